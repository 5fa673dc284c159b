/* Buffers on a GPU, on two ranks. It declares the driver's functions, so as to need no toolkit. */
#include "check.h"

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuMemAlloc_v2(void **address, size_t bytes);
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream);
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream);

static halay_options on_gpu = HALAY_OPTIONS_INIT;

static float *upload(void) {
    const float values[4] = {1 + rank, 10, 20, 30};
    void *address;
    CHECK(cuMemAlloc_v2(&address, sizeof values) == 0);
    CHECK(cuMemcpyHtoDAsync_v2(address, values, sizeof values, on_gpu.stream) == 0);
    return address;
}

static const float *download(const void *address, size_t count) {
    static float values[8];
    CHECK(cuMemcpyDtoHAsync_v2(values, address, count * sizeof(float), on_gpu.stream) == 0);
    CHECK(cuStreamSynchronize(on_gpu.stream) == 0);
    return values;
}

static void ordered(void) {
    float *input = upload(), *output = upload();
    OK(halay_allreduce(world, input, output, 4, HALAY_F32, HALAY_SUM, &on_gpu));
    HOLDS(float, download(output, 4), 3, 20, 40, 60);
    OK(halay_allreduce(world, NULL, NULL, 0, HALAY_F32, HALAY_SUM, &on_gpu));
    if (rank == 1) OK(halay_send(world, input, 2, HALAY_F32, 0, &on_gpu));
    else OK(halay_receive(world, input, 2, HALAY_F32, 1, &on_gpu));
    HOLDS(float, download(input, 2), 2, 10);
}

static void submitted(void) {
    float *named = upload(), *started = upload();
    halay_options in_order = on_gpu;
    in_order.flags |= HALAY_IN_ORDER;
    halay_pending first, second;
    OK(halay_submit_allreduce(world, "a", named, named, 4, HALAY_F32, HALAY_AVERAGE, &on_gpu, &first));
    OK(halay_submit_broadcast(world, NULL, started, 4, HALAY_F32, 1, &in_order, &second));
    OK(halay_wait(second, NULL, 0));
    OK(halay_wait(first, NULL, 0));
    HOLDS(float, download(named, 4), 1.5, 10, 20, 30);
    HOLDS(float, download(started, 4), 2, 10, 20, 30);
}

static void allocated(void) {
    halay_options shaped = on_gpu;
    shaped.shapes = &(halay_shape){(uint64_t[]){1 + rank, 2}, 2};
    halay_buffer all;
    OK(halay_allgatherv(world, upload(), 2 + 2 * rank, HALAY_F32, &shaped, &all));
    CHECK(all.count == 6);
    HOLDS(uint64_t, all.rows, 1, 2);
    HOLDS(float, download(all.data, 6), 1, 10, 2, 10, 20, 30);
    OK(halay_free(all.handle));
    INVALID(halay_allgatherv(world, upload(), 1, HALAY_F32, &shaped, &all), "does not fit");
}

static void tagged(void) {
    halay_pending sending, receiving;
    void *received = upload();
    OK(halay_submit_send(world, 7, upload(), 4, HALAY_F32, 1 - rank, &on_gpu, &sending));
    OK(halay_submit_receive(world, 7, received, 4, HALAY_F32, 1 - rank, &on_gpu, &receiving));
    OK(halay_wait(sending, NULL, 0));
    OK(halay_wait(receiving, NULL, 0));
    HOLDS(float, download(received, 4), 2 - rank, 10, 20, 30);
}

int main(void) {
    start(2, NULL, 0);
    void *context;
    on_gpu.flags = HALAY_ON_GPU, on_gpu.device = rank;
    CHECK(cuInit(0) == 0 && cuDevicePrimaryCtxRetain(&context, rank) == 0);
    CHECK(cuCtxSetCurrent(context) == 0 && cuStreamCreate(&on_gpu.stream, 1) == 0);
    RUN(ordered);
    RUN(submitted);
    RUN(allocated);
    RUN(tagged);
    OK(halay_shutdown(world));
}
