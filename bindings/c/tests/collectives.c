/* Every call of release 0.1.0 gives the right values, on three ranks.
 * Frozen: it is also compiled against released/halay.h, so test later calls in another file. */
#include <semaphore.h>

#include "check.h"

static void places(void) {
    int32_t answer;
    OK(halay_local_rank(world, &answer));
    CHECK(answer == rank);
    OK(halay_local_size(world, &answer));
    CHECK(answer == 3);
    OK(halay_host_of(world, 2, &answer));
    CHECK(answer == 0);
    CHECK(strchr(halay_version(), '.'));
    OK(halay_barrier(world));
}

/* The greatest of -1, 0 and 1 tells signed from unsigned, and a sum integers from floats. */
#define EXERCISE(type, code, greatest)                                                  \
    do {                                                                                \
        type mine[2] = {(type)(rank - 1), (type)(rank + 1)}, all[2];                    \
        halay_pending pending;                                                          \
        OK(halay_allreduce(world, mine, all, 2, code, HALAY_MAX, NULL));                \
        HOLDS(type, all, (type)greatest, 3);                                            \
        OK(halay_submit_allreduce(world, #type, mine, mine, 2, code, HALAY_SUM, NULL,   \
                                  &pending));                                           \
        OK(halay_wait(pending, NULL, 0));                                               \
        HOLDS(type, mine, 0, 6);                                                        \
    } while (0)

static void types(void) {
    EXERCISE(float, HALAY_F32, 1);
    EXERCISE(double, HALAY_F64, 1);
    EXERCISE(int8_t, HALAY_I8, 1);
    EXERCISE(uint8_t, HALAY_U8, -1);
    EXERCISE(int16_t, HALAY_I16, 1);
    EXERCISE(uint16_t, HALAY_U16, -1);
    EXERCISE(int32_t, HALAY_I32, 1);
    EXERCISE(uint32_t, HALAY_U32, -1);
    EXERCISE(int64_t, HALAY_I64, 1);
    EXERCISE(uint64_t, HALAY_U64, -1);
    uint16_t halves[2] = {0x3c00, 0x3f80}; /* 1, in each format */
    OK(halay_allreduce(world, &halves[0], &halves[0], 1, HALAY_F16, HALAY_SUM, NULL));
    OK(halay_allreduce(world, &halves[1], &halves[1], 1, HALAY_BF16, HALAY_SUM, NULL));
    HOLDS(uint16_t, halves, 0x4200, 0x4040);
}

static float reduced(float mine, halay_op op, const halay_options *options) {
    OK(halay_allreduce(world, &mine, &mine, 1, HALAY_F32, op, options));
    return mine;
}

static void reductions(void) {
    CHECK(reduced(rank + 2, HALAY_SUM, NULL) == 9 && reduced(rank + 2, HALAY_PRODUCT, NULL) == 24);
    CHECK(reduced(rank + 2, HALAY_MIN, NULL) == 2 && reduced(rank + 2, HALAY_AVERAGE, NULL) == 3);
    CHECK(reduced(rank == 0 ? 0 : 5, HALAY_ADASUM, NULL) == 5);
    OK(halay_allreduce(world, NULL, NULL, 0, HALAY_F32, HALAY_SUM, NULL));

    halay_options options = HALAY_OPTIONS_INIT;
    options.prescale = 2, options.postscale = 10;
    CHECK(reduced(1, HALAY_PRODUCT, &options) == 80);
    options.prescale = options.postscale = 1;
    options.compression = HALAY_F16;
    CHECK(reduced(1025.25f, HALAY_MAX, &options) == 1025);
    options.compression = HALAY_BF16;
    CHECK(reduced(1025.25f, HALAY_MAX, &options) == 1024);
#ifdef HALAY_I4 /* which the released header lacks */
    /* One host loses nothing. */
    options.compression = HALAY_I4;
    CHECK(reduced(1025.25f, HALAY_AVERAGE, &options) == 1025.25f);
#endif

    int32_t values[4] = {1, 2, 3, 4}, share[2] = {0};
    OK(halay_reduce_scatter(world, values, 4, share, rank ? 1 : 2, HALAY_I32, HALAY_SUM, NULL));
    HOLDS(int32_t, share, rank ? 6 + 3 * rank : 3, rank ? 0 : 6);
    OK(halay_reduce(world, values, 1, HALAY_I32, HALAY_SUM, 1, NULL));
    CHECK(values[0] == (rank == 1 ? 3 : 1));
}

static void equal_pieces(void) {
    int16_t mine = 10 + rank, all[3] = {0}, row[3] = {rank, 3 + rank, 6 + rank};
    OK(halay_allgather(world, &mine, all, 1, HALAY_I16, NULL));
    HOLDS(int16_t, all, 10, 11, 12);
    all[rank] = 20 + rank;
    OK(halay_allgather(world, &all[rank], all, 1, HALAY_I16, NULL));
    HOLDS(int16_t, all, 20, 21, 22);
    OK(halay_gather(world, &mine, rank == 2 ? all : NULL, 1, HALAY_I16, 2, NULL));
    CHECK(all[1] == (rank == 2 ? 11 : 21));
    OK(halay_scatter(world, rank == 1 ? row : NULL, &mine, 1, HALAY_I16, 1, NULL));
    CHECK(mine == 1 + 3 * rank);
    OK(halay_alltoall(world, row, all, 1, HALAY_I16, NULL));
    HOLDS(int16_t, all, 3 * rank, 3 * rank + 1, 3 * rank + 2);
    OK(halay_broadcast(world, row, 3, HALAY_I16, 2, NULL));
    HOLDS(int16_t, row, 2, 5, 8);
}

static void uneven_pieces(void) {
    const double values[4] = {1, 2, 3, 4};
    const uint64_t splits[3] = {2, 1, 1};
    halay_buffer result;
    halay_options in_pairs = HALAY_OPTIONS_INIT;
    in_pairs.shapes = &(halay_shape){(uint64_t[]){rank, 2}, 2};
    OK(halay_allgatherv(world, values, 2 * rank, HALAY_F64, &in_pairs, &result));
    HOLDS(uint64_t, result.rows, 0, 1, 2);
    YIELDS(double, result, 1, 2, 1, 2, 3, 4);

    OK(halay_gatherv(world, values, rank, HALAY_F64, 1, NULL, &result));
    if (rank == 1) {
        YIELDS(double, result, 1, 1, 2);
    } else {
        CHECK(!result.data && !result.rows && result.count == 0);
        OK(halay_free(result.handle));
    }

    OK(halay_alltoallv(world, values, 4, HALAY_F64, splits, NULL, &result));
    HOLDS(uint64_t, result.rows, splits[rank], splits[rank], splits[rank]);
    if (rank == 0) YIELDS(double, result, 1, 2, 1, 2, 1, 2);
    else YIELDS(double, result, rank + 2, rank + 2, rank + 2);

    OK(halay_scatterv(world, values, rank ? 0 : 4, HALAY_F64, splits, 0, NULL, &result));
    if (rank == 0) YIELDS(double, result, 1, 2);
    else YIELDS(double, result, rank + 2);
}

static void messages(void) {
    int32_t next = (rank + 1) % 3, previous = (rank + 2) % 3, token = -1;
    OK(halay_send_receive(world, &rank, 1, next, &token, 1, previous, HALAY_I32, NULL));
    CHECK(token == previous);
    if (rank == 0) OK(halay_send(world, &token, 1, HALAY_I32, 2, NULL));
    if (rank == 2) OK(halay_receive(world, &token, 1, HALAY_I32, 0, NULL));
    CHECK(token == (rank == 1 ? 0 : 2));
}

/* Each rank submits in another order, and four of the calls read one input. */
static void named(void) {
    const int32_t input[3] = {rank, 10, 20};
    int32_t sum[3], seed = rank;
    halay_options urgent = HALAY_OPTIONS_INIT;
    urgent.priority = 5;
    halay_pending pending[6];
    for (int step = 0; step < 6; step++) {
        int call = (step + 2 * rank) % 6;
        halay_pending *out = &pending[call];
        halay_type type = HALAY_I32;
        OK(call == 0   ? halay_submit_allreduce(world, "a", input, sum, 3, type, HALAY_SUM, NULL, out)
           : call == 1 ? halay_submit_broadcast(world, "b", &seed, 1, type, 2, &urgent, out)
           : call == 2 ? halay_submit_allgatherv(world, "c", input, rank, type, NULL, out)
           : call == 3 ? halay_submit_alltoallv(world, "d", input, 3, type, NULL, NULL, out)
           : call == 4 ? halay_submit_reduce_scatter(world, "é", input, 3, type, HALAY_MAX, NULL, out)
                       : halay_submit_barrier(world, "f", NULL, out));
    }
    for (bool done = false; !done;) OK(halay_is_done(pending[0], &done));
    OK(halay_wait(pending[0], NULL, 0));
    HOLDS(int32_t, sum, 3, 30, 60);
    OK(halay_wait(pending[1], NULL, 0));
    CHECK(seed == 2);
    halay_buffer result;
    OK(halay_wait(pending[2], &result, 1));
    YIELDS(int32_t, result, 1, 2, 10);
    OK(halay_wait(pending[3], &result, 1));
    if (rank == 0) YIELDS(int32_t, result, 0, 1, 2);
    else YIELDS(int32_t, result, 10 * rank, 10 * rank, 10 * rank);
    OK(halay_wait(pending[4], &result, 1));
    YIELDS(int32_t, result, rank ? 10 * rank : 2);
    OK(halay_wait(pending[5], NULL, 0));
}

#ifdef HALAY_IN_ORDER /* The released header lacks these. */
static void tagged(void) {
    int32_t next = (rank + 1) % 3, previous = (rank + 2) % 3, from = -1;
    double sent[2] = {rank, rank + 0.5}, first = -1, second = -1;
    halay_pending pending[4];
    OK(halay_submit_send(world, 1, &sent[0], 1, HALAY_F64, next, NULL, &pending[0]));
    OK(halay_submit_send(world, 2, &sent[1], 1, HALAY_F64, next, NULL, &pending[1]));
    OK(halay_submit_receive_any(world, 2, &second, 1, HALAY_F64, &from, NULL, &pending[2]));
    OK(halay_wait(pending[2], NULL, 0));
    OK(halay_submit_receive(world, 1, &first, 1, HALAY_F64, previous, NULL, &pending[3]));
    OK(halay_wait(pending[3], NULL, 0));
    OK(halay_wait(pending[0], NULL, 0));
    OK(halay_wait(pending[1], NULL, 0));
    CHECK(from == previous && first == previous && second == previous + 0.5);
}

static void finish(halay_pending pending, void *finished) {
    OK(halay_wait(pending, NULL, 0));
    CHECK(sem_post(finished) == 0);
}

static void started_with_callbacks(void) {
    halay_options in_order = HALAY_OPTIONS_INIT;
    in_order.flags = HALAY_IN_ORDER;
    sem_t finished;
    CHECK(sem_init(&finished, 0, 0) == 0);
    int32_t sums[20];
    for (int32_t call = 0; call < 20; call++) {
        int32_t *sum = &sums[call];
        *sum = call;
        if (call % 3 == rank) {
            OK(halay_allreduce(world, sum, sum, 1, HALAY_I32, HALAY_SUM, NULL));
            CHECK(sem_post(&finished) == 0);
            continue;
        }
        halay_pending pending;
        OK(halay_submit_allreduce(world, NULL, sum, sum, 1, HALAY_I32, HALAY_SUM, &in_order, &pending));
        for (bool done = call % 2; !done;) OK(halay_is_done(pending, &done));
        OK(halay_when_done(pending, finish, &finished));
    }
    for (int32_t call = 0; call < 20; call++) CHECK(sem_wait(&finished) == 0);
    for (int32_t call = 0; call < 20; call++) CHECK(sums[call] == 3 * call);

    halay_pending pending;
    INVALID(halay_submit_barrier(world, "name", &in_order, &pending), "name must be null");
    SPENT(halay_when_done(1, finish, NULL));
    INVALID(halay_when_done(1, NULL, NULL), "callback is null");
}

static void bitwise(void) {
    uint32_t bits = 24 | 1 << rank | (rank < 2) << 5, combined[3];
    OK(halay_allreduce(world, &bits, &combined[0], 1, HALAY_U32, HALAY_BIT_AND, NULL));
    OK(halay_allreduce(world, &bits, &combined[1], 1, HALAY_U32, HALAY_BIT_OR, NULL));
    OK(halay_allreduce(world, &bits, &combined[2], 1, HALAY_U32, HALAY_BIT_XOR, NULL));
    HOLDS(uint32_t, combined, 24, 63, 31);
}
#endif

static void groups(void) {
    uint8_t weights[6] = {1, 2, 3, 4, 5, 6}, bias[3] = {7, 8, 9};
    void *buffers[2] = {weights, bias};
    const void *inputs[2] = {weights, bias};
    const uint64_t counts[2] = {6, 3};
    halay_pending pending;
    halay_buffer results[2];
    OK(halay_submit_grouped_allgatherv(world, "g", inputs, (uint64_t[]){1, rank}, 2, HALAY_U8, NULL,
                                       &pending));
    OK(halay_wait(pending, results, 2));
    YIELDS(uint8_t, results[0], 1, 1, 1);
    YIELDS(uint8_t, results[1], 7, 7, 8);

    halay_options shaped = HALAY_OPTIONS_INIT;
    shaped.shapes = (halay_shape[]){{(uint64_t[]){3, 2}, 2}, {(uint64_t[]){3}, 1}};
    OK(halay_submit_grouped_reduce_scatter(world, "g", inputs, counts, 2, HALAY_U8, HALAY_SUM,
                                           &shaped, &pending));
    OK(halay_wait(pending, results, 2));
    YIELDS(uint8_t, results[0], 3 + 6 * rank, 6 + 6 * rank);
    YIELDS(uint8_t, results[1], 21 + 3 * rank);

    OK(halay_submit_grouped_allreduce(world, "g", buffers, counts, 2, HALAY_U8, HALAY_SUM, NULL,
                                      &pending));
    OK(halay_wait(pending, NULL, 0));
    HOLDS(uint8_t, weights, 3, 6, 9, 12, 15, 18);
    HOLDS(uint8_t, bias, 21, 24, 27);

    OK(halay_submit_grouped_allreduce(world, "none", NULL, NULL, 0, HALAY_U8, HALAY_SUM, NULL,
                                      &pending));
    OK(halay_wait(pending, NULL, 0));
}

static void process_sets(void) {
    halay_set ends = 1;
    OK(halay_set_create(world, (int32_t[]){2, 0}, 2, &ends));
    CHECK((ends == 0) == (rank == 1));
    if (rank == 1) return;
    int32_t place, size, total = rank + 1;
    OK(halay_rank(ends, &place));
    OK(halay_size(ends, &size));
    CHECK(place == rank / 2 && size == 2);
    OK(halay_world_rank(ends, 1, &place));
    OK(halay_allreduce(ends, &total, &total, 1, HALAY_I32, HALAY_SUM, NULL));
    CHECK(place == 2 && total == 4);
    OK(halay_set_remove(ends));
}

static void joining(void) {
    for (int step = 0; step < (rank == 1 ? 2 : 1); step++) {
        int32_t present = 1;
        halay_pending pending;
        OK(halay_submit_allreduce(world, "present", &present, &present, 1, HALAY_I32, HALAY_SUM,
                                  NULL, &pending));
        OK(halay_wait(pending, NULL, 0));
        CHECK(present == (step ? 1 : 3));
    }
    int32_t last;
    OK(halay_join(world, &last));
    CHECK(last == 1);
}

static void memory_that_outlives_its_world(void) {
    halay_buffer buffer;
    OK(halay_alloc(world, 1 << 18, HALAY_F32, &buffer));
    float *values = buffer.data;
    CHECK(buffer.count == 1 << 18);
    values[buffer.count - 1] = rank;
    OK(halay_allreduce(world, values, values, buffer.count, HALAY_F32, HALAY_SUM, NULL));
    OK(halay_shutdown(world));
    CHECK(values[0] == 0 && values[buffer.count - 1] == 3);
    OK(halay_free(buffer.handle));
}

int main(void) {
    start(3, NULL, 0);
    RUN(places);
    RUN(types);
    RUN(reductions);
    RUN(equal_pieces);
    RUN(uneven_pieces);
    RUN(messages);
    RUN(named);
#ifdef HALAY_IN_ORDER
    RUN(started_with_callbacks);
    RUN(bitwise);
    RUN(tagged);
#endif
    RUN(groups);
    RUN(process_sets);
    RUN(joining);
    RUN(memory_that_outlives_its_world);
}
