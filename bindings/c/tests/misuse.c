/* Each mistake returns an error and leaves the world working, on two ranks. */
#include <math.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/mman.h>

#include "check.h"

#define SUM(input, output, count, options) \
    halay_allreduce(world, input, output, count, HALAY_F32, HALAY_SUM, options)
#define SUBMIT(name, input, output, count, pending) \
    halay_submit_allreduce(world, name, input, output, count, HALAY_F32, HALAY_SUM, NULL, pending)
#define GROUP(buffers, counts, size) \
    halay_submit_grouped_allreduce(world, "g", buffers, counts, size, HALAY_F32, HALAY_SUM, NULL, &pending)

/* Programs that were built against libhalay.so.1 rely on these. */
_Static_assert(offsetof(halay_options, prescale) == 8 && offsetof(halay_options, postscale) == 16 &&
                   offsetof(halay_options, shapes) == 24 &&
                   offsetof(halay_options, compression) == 32 &&
                   offsetof(halay_options, priority) == 36,
               "halay_options may only grow");
_Static_assert(sizeof(halay_buffer) == 32 && offsetof(halay_buffer, handle) == 24 &&
                   sizeof(halay_shape) == 16 && sizeof(halay_setting) == 16,
               "these are frozen");
_Static_assert(HALAY_F16 == 101 && HALAY_U64 == 112 && HALAY_SUM == 201 && HALAY_ADASUM == 206 &&
                   HALAY_ERROR_INVALID_CALL == 3 && HALAY_ERROR_OTHER == 16,
               "these are frozen");

static float data[8];
static halay_pending pending;
static halay_buffer buffer;

static void null_pointers(void) {
    const char *null = "is a null pointer";
    INVALID(halay_init(NULL, 0, NULL), "halay_init: world is a null pointer");
    CHECK(halay_error_rank() == -1);
    INVALID(halay_init(NULL, 1, &world), null);
    INVALID(halay_init(&(halay_setting){NULL, "1"}, 1, &world), null);
    INVALID(halay_init(&(halay_setting){"HALAY_ALGO", NULL}, 1, &world), null);
    INVALID(halay_rank(world, NULL), null);
    INVALID(halay_join(world, NULL), null);
    INVALID(halay_set_create(world, NULL, 1, &(halay_set){0}), null);
    INVALID(halay_set_create(world, &rank, 1, NULL), null);
    INVALID(halay_alloc(world, 1, HALAY_F32, NULL), null);
    INVALID(SUM(NULL, data, 1, NULL), "input is a null pointer");
    INVALID(SUM(data, NULL, 1, NULL), "output is a null pointer");
    INVALID(SUM(NULL, NULL, 1, NULL), null);
    INVALID(halay_reduce(world, NULL, 1, HALAY_F32, HALAY_SUM, 0, NULL), null);
    INVALID(halay_broadcast(world, NULL, 1, HALAY_F32, 0, NULL), null);
    INVALID(halay_allgather(world, NULL, NULL, 1, HALAY_F32, NULL), null);
    INVALID(halay_gather(world, data, NULL, 1, HALAY_F32, rank, NULL), null);
    INVALID(halay_scatter(world, NULL, data, 1, HALAY_F32, rank, NULL), null);
    INVALID(halay_allgatherv(world, data, 1, HALAY_F32, NULL, NULL), null);
    INVALID(halay_send(world, NULL, 1, HALAY_F32, 1 - rank, NULL), null);
    INVALID(halay_receive(world, NULL, 1, HALAY_F32, 1 - rank, NULL), null);
    INVALID(SUBMIT(NULL, data, data, 1, &pending), null);
    INVALID(SUBMIT("a", data, data, 1, NULL), null);
    INVALID(GROUP(NULL, (uint64_t[]){1}, 1), null);
    INVALID(GROUP((void *[]){data}, NULL, 1), null);
    INVALID(GROUP(((void *[]){data, NULL}), ((uint64_t[]){1, 1}), 2), "buffers[1]: it is a null");
}

static void bad_values(void) {
    INVALID(halay_allreduce(world, data, data, 1, 0, HALAY_SUM, NULL), "0 is not a type");
    INVALID(halay_allreduce(world, data, data, 1, HALAY_SUM, HALAY_F32, NULL), "is not a type");
    INVALID(halay_allreduce(world, data, data, 1, HALAY_F32, -1, NULL), "-1 is not an op");
    INVALID(halay_allreduce(world, data, data, 1, HALAY_I32, HALAY_ADASUM, NULL), "Adasum");
    INVALID(halay_alloc(world, 1, HALAY_U64 + 1, &buffer), "is not a type");
    INVALID(halay_broadcast(world, data, 1, HALAY_F32, -1, NULL), "root is -1");
    INVALID(halay_broadcast(world, data, 1, HALAY_F32, 65536, NULL), "no root 65536");
    INVALID(halay_send(world, data, 1, HALAY_F32, 2, NULL), "no rank 2");
    INVALID(halay_host_of(world, 2, &(int32_t){0}), "no rank 2");
    INVALID(halay_set_create(world, (int32_t[]){-3}, 1, &(halay_set){0}), "is -3");
    INVALID(halay_reduce_scatter(world, data, 4, data + 4, 3, HALAY_F32, HALAY_SUM, NULL), "needs 2");
    INVALID(SUBMIT("\xff", data, data, 1, &pending), "not UTF-8");
    INVALID(halay_set_remove(world), "halay_shutdown");
    FAILS(halay_init(&(halay_setting){"HALAY_ALGO", "best"}, 1, &world), HALAY_ERROR_SETTING, "best");
    CHECK(!strcmp(halay_status_name(HALAY_ERROR_OTHER), "HALAY_ERROR_OTHER"));
    CHECK(!strcmp(halay_status_name(-7), "unknown"));
}

static void bad_options(void) {
    const halay_options good = HALAY_OPTIONS_INIT;
    halay_options options = {0};
    INVALID(SUM(data, data, 1, &options), "options.size is 0");
    options.size = sizeof options;
    INVALID(SUM(data, data, 1, &options), "a scale factor is 0");
    options = good, options.postscale = NAN;
    INVALID(SUM(data, data, 1, &options), "NaN");
    options = good, options.compression = HALAY_F32;
    INVALID(SUM(data, data, 1, &options), "options.compression");
    options.compression = HALAY_I8;
    INVALID(halay_allreduce(world, data, data, 1, HALAY_F32, HALAY_MAX, &options), "quantisation");
    options = good, options.shapes = &(halay_shape){(uint64_t[]){2, 3}, 2};
    INVALID(SUM(data, data, 5, &options), "does not fit");
    options.shapes = &(halay_shape){NULL, 2};
    INVALID(SUM(data, data, 1, &options), "null");
    options.shapes = &(halay_shape){(uint64_t[]){1}, 65};
    INVALID(SUM(data, data, 1, &options), "the limit is 64");

    options = good, options.flags = 4;
    INVALID(SUM(data, data, 1, &options), "this libhalay lacks");
    options = good, options.device = 1;
    INVALID(SUM(data, data, 1, &options), "add HALAY_ON_GPU");
    options.flags = HALAY_ON_GPU, options.device = -1;
    INVALID(SUM(data, data, 1, &options), "options.device");

    struct { halay_options known; uint64_t later; } newer = {good, 1};
    newer.known.size = sizeof newer;
    INVALID(SUM(data, data, 1, &newer.known), "this libhalay lacks");
    newer.later = 0;
    OK(SUM(data, data, 1, &newer.known));
}

static void bad_extents(void) {
    const char *large = "no memory is so large";
    INVALID(SUM((char *)data + 2, data + 4, 1, NULL), "align it to 4 bytes");
    INVALID(halay_rank(world, (int32_t *)((char *)data + 1)), "align it to 4 bytes");
    INVALID(SUM(data, data, UINT64_MAX, NULL), large);
    INVALID(SUM(data, data, UINT64_C(1) << 62, NULL), large); /* its bytes wrap to 0 */
    INVALID(halay_alltoall(world, data, data + 4, UINT64_C(1) << 63, HALAY_U8, NULL), large);
    INVALID(halay_alltoallv(world, data, 2, HALAY_F32, (uint64_t[]){UINT64_MAX, 3}, NULL, &buffer),
            "only 2 rows");
    INVALID(halay_set_create(world, &rank, UINT64_MAX, &(halay_set){0}), "more than the world");
    INVALID(GROUP((void *[]){data}, (uint64_t[]){1}, 16385), "16384");
    FAILS(halay_alloc(world, UINT64_MAX, HALAY_F64, &buffer), HALAY_ERROR_SYSTEM, "cannot allocate");

    /* No bit of a count is lost. */
    uint64_t count = (UINT64_C(1) << 33) + 2;
    void *zeros = mmap(NULL, count, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(zeros != MAP_FAILED);
    INVALID(halay_reduce_scatter(world, zeros, count, data, 1, HALAY_U8, HALAY_SUM, NULL),
            "needs 4294967297");
    munmap(zeros, count);
}

static void overlaps(void) {
    INVALID(SUM(data, data + 3, 4, NULL), "output overlaps input");
    INVALID(halay_allgather(world, data + 1 - rank, data, 1, HALAY_F32, NULL), "overlaps");
    INVALID(halay_alltoall(world, data, data, 1, HALAY_F32, NULL), "overlaps");
    INVALID(SUBMIT("a", data + 1, data, 2, &pending), "another buffer of this call");
    INVALID(GROUP(((void *[]){data, data + 1}), ((uint64_t[]){2, 2}), 2), "another buffer of this");

    OK(halay_alloc(world, 4, HALAY_F32, &buffer));
    OK(SUBMIT("held", buffer.data, data, 4, &pending));
    INVALID(SUM(data + 3, data + 4, 1, NULL), "the named call \"held\"");
    INVALID(SUM(data + 4, buffer.data, 1, NULL), "\"held\"");
    INVALID(SUBMIT("other", data, data, 1, &pending), "\"held\"");
    INVALID(halay_free(buffer.handle), "\"held\"");
    OK(SUM(buffer.data, data + 4, 4, NULL));
    OK(halay_wait(pending, NULL, 0));
    OK(SUM(data, data, 8, NULL));
    OK(halay_free(buffer.handle));
}

static void spent_handles(void) {
    SPENT(halay_free(buffer.handle));
    SPENT(halay_wait(pending, NULL, 0));
    SPENT(halay_is_done(pending, &(bool){false}));
    SPENT(halay_barrier(0));
    SPENT(halay_barrier(UINT64_MAX));

    OK(halay_submit_allgatherv(world, "a", data, 1, HALAY_F32, NULL, &pending));
    SPENT(halay_barrier(pending));
    SPENT(halay_free(pending));
    SPENT(halay_wait(world, NULL, 0));
    INVALID(halay_wait(pending, NULL, 0), "must be 1");
    INVALID(halay_wait(pending, NULL, 1), "null");
    INVALID(halay_is_done(pending, NULL), "null");
    OK(halay_wait(pending, &buffer, 1));
    uint64_t totals[2];
    OK(halay_submit_allreduce(world, "rows", buffer.rows, totals, 2, HALAY_U64, HALAY_SUM, NULL,
                              &pending));
    INVALID(halay_free(buffer.handle), "its list of rows");
    OK(halay_wait(pending, NULL, 0));
    OK(halay_free(buffer.handle));

    halay_set alone;
    OK(halay_set_create(world, &rank, 1, &alone));
    INVALID(halay_shutdown(alone), "this is a process set");
    OK(halay_set_remove(alone));
    SPENT(halay_set_remove(alone));
    SPENT(halay_barrier(alone));
}

static void *wait_once(void *status) {
    *(halay_status *)status = halay_wait(pending, NULL, 0);
    return NULL;
}

static void two_threads_wait_for_one_call(void) {
    for (int round = 0; round < 20; round++) {
        halay_status mine, theirs;
        pthread_t thread;
        data[0] = 1;
        OK(SUBMIT("raced", data, data, 1, &pending));
        CHECK(pthread_create(&thread, NULL, wait_once, &theirs) == 0);
        wait_once(&mine);
        pthread_join(thread, NULL);
        CHECK(mine * theirs == HALAY_OK && mine + theirs == HALAY_ERROR_HANDLE && data[0] == 2);
    }
}

/* No other rank makes these calls. One has a thread waiting for it, and one is forgotten. */
static void shutting_down_with_calls_pending(void) {
    halay_set alone;
    halay_pending forgotten;
    halay_status waited;
    pthread_t thread;
    float *lent = calloc(4, sizeof *lent);
    OK(halay_set_create(world, &rank, 1, &alone));
    OK(SUBMIT(rank ? "a" : "b", lent, lent, 4, &forgotten));
    OK(SUBMIT(rank ? "c" : "d", data, data, 1, &pending));
    CHECK(pthread_create(&thread, NULL, wait_once, &waited) == 0);
    for (bool done; halay_is_done(pending, &done) == HALAY_OK;) sched_yield();
    OK(halay_barrier(world));
    OK(halay_shutdown(world));
    pthread_join(thread, NULL);
    CHECK(waited == HALAY_ERROR_SHUT_DOWN || waited == HALAY_ERROR_PEER_LEFT);
    SPENT(halay_wait(forgotten, NULL, 0));
    SPENT(halay_barrier(alone));
    SPENT(halay_barrier(world));
    SPENT(halay_shutdown(world));

    halay_set old = world;
    start(2, NULL, 0);
    SPENT(halay_barrier(old));
    lent[3] = 1;
    OK(SUM(lent, lent, 4, NULL));
    CHECK(lent[3] == 2);
    free(lent);
}

/* By now this thread's storage is gone. */
static void shutting_down_at_exit(void) {
    OK(halay_shutdown(world));
    CHECK(halay_barrier(world) == HALAY_ERROR_HANDLE && halay_error_message());
    passed(__func__);
}

int main(void) {
    CHECK(!strcmp(halay_error_message(), ""));
    start(2, NULL, 0);
    RUN(null_pointers);
    RUN(bad_values);
    RUN(bad_options);
    RUN(bad_extents);
    RUN(overlaps);
    RUN(spent_handles);
    RUN(two_threads_wait_for_one_call);
    RUN(shutting_down_with_calls_pending);
    atexit(shutting_down_at_exit);
}
