/* Times MPI's collectives on float32; one JSON line per size.
 * This defines the timing method that `halay bench` and horovod_step.py follow.
 *
 *   mpicc -O3 mpi_collectives.c -o mpi_collectives
 *   mpirun -np 2 ./mpi_collectives allreduce 8 1K 64K allgather 1M 16M
 *
 * Sizes apply to the form named before them; see FORMS. As in nccl-tests, a size
 * covers the pieces of all ranks, where a collective has pieces.
 *
 * Environment: REPEATS (default 7) and REPEAT_MS (default 60). FRESH=1 rewrites
 * the buffer before every call, as `halay bench --fresh` does.
 * time_us is the median over repeats of the slowest rank's mean time per call.
 *
 * An in-place sum multiplies the data by the rank count on each call, so calls
 * are timed in bursts short enough to stay finite. Between bursts, off the
 * clock, the result is checked and the buffer is refilled.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_REPEATS 101
#define PERIOD 61
#define TINY 0x1p-100f /* far above the denormals; leaves 2^200 of headroom */

typedef enum {
    ALLREDUCE,
    BROADCAST,
    ALLGATHER,
    ALLGATHER_IN_PLACE,
    ALLTOALL,
    ALLTOALL_IN_PLACE,
    REDUCE_SCATTER,
    REDUCE_SCATTER_COUNTS,
    REDUCE_SCATTER_IN_PLACE,
    COPY, /* within each rank, for the bandwidth of memory */
    FORM_COUNT
} Form;

static const char *const FORMS[FORM_COUNT] = {
    [ALLREDUCE] = "allreduce",
    [BROADCAST] = "broadcast",
    [ALLGATHER] = "allgather",
    [ALLGATHER_IN_PLACE] = "allgather-in-place",
    [ALLTOALL] = "alltoall",
    [ALLTOALL_IN_PLACE] = "alltoall-in-place",
    [REDUCE_SCATTER] = "reduce-scatter",
    [REDUCE_SCATTER_COUNTS] = "reduce-scatter-counts",
    [REDUCE_SCATTER_IN_PLACE] = "reduce-scatter-in-place",
    [COPY] = "copy",
};

typedef struct {
    Form form;
    int count; /* elements in one piece */
    int *counts; /* `count` for each rank */
    float *input, *output;
} Work;

static int rank, ranks, is_fresh;

static void die(const char *why) {
    fprintf(stderr, "mpi_collectives: rank %d: %s\n", rank, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Rank 0's value, since mpirun does not carry variables to other hosts. */
static int env_int(const char *name, int fallback) {
    const char *text = getenv(name);
    int value = text ? atoi(text) : fallback;
    MPI_Bcast(&value, 1, MPI_INT, 0, MPI_COMM_WORLD);
    return value;
}

static size_t parse_size(const char *text) {
    char *end;
    size_t bytes = strtoull(text, &end, 10);
    if (*end == 'K' || *end == 'M') bytes <<= *end++ == 'K' ? 10 : 20;
    if (*end || bytes == 0 || bytes % 4 || bytes / 4 > 0x7fffffff)
        die("a size is a positive multiple of 4 bytes, such as 64K; a form is one of FORMS");
    return bytes;
}

static double slowest(double mine) {
    MPI_Allreduce(MPI_IN_PLACE, &mine, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return mine;
}

static int min(int a, int b) { return a < b ? a : b; }

/* Writes TINY times first, first + 1, and so on. The period is prime, so a misplaced chunk shows. */
static void fill(float *data, int count, int first) {
    for (long at = 0; at < count; at += PERIOD)
        for (int i = 0, n = min(PERIOD, count - at); i < n; i++)
            data[at + i] = TINY * (float)(first + i);
}

/* Expects what `fill` writes, multiplied by the rank count `sums` times. */
static void check(const float *data, int count, double first, int sums) {
    double scale = TINY;
    for (int sum = 0; sum < sums; sum++) scale *= ranks;
    float least[PERIOD], most[PERIOD];
    for (int i = 0; i < PERIOD; i++) {
        double expected = scale * (first + i);
        least[i] = (float)(expected * 0.9999);
        most[i] = (float)(expected * 1.0001);
    }
    int right = 0;
    for (long at = 0; at < count; at += PERIOD)
        for (int i = 0, n = min(PERIOD, count - at); i < n; i++)
            right += (data[at + i] > least[i]) & (data[at + i] < most[i]);
    if (right != count) die("wrong result");
}

static float *piece(float *data, const Work *work, int index) {
    return data + (size_t)index * work->count;
}

/* The first value of the piece that one rank has for another. */
static int mark(int from, int to) { return 1 + from + ranks * to; }

static void prepare(const Work *work) {
    int count = work->count;
    size_t piece_bytes = count * sizeof(float);
    switch (work->form) {
    case ALLREDUCE:
    case BROADCAST: fill(work->output, count, mark(rank, 0)); break;
    case COPY:
        memset(work->output, 0, piece_bytes);
        fill(work->input, count, mark(0, 0));
        break;
    case ALLGATHER:
    case ALLGATHER_IN_PLACE:
        memset(work->output, 0, ranks * piece_bytes);
        fill(work->form == ALLGATHER ? work->input : piece(work->output, work, rank), count,
             mark(rank, 0));
        break;
    case ALLTOALL_IN_PLACE:
    case REDUCE_SCATTER_IN_PLACE:
        for (int to = 0; to < ranks; to++) fill(piece(work->output, work, to), count, mark(rank, to));
        break;
    default:
        memset(work->output, 0, (work->form == ALLTOALL ? ranks : 1) * piece_bytes);
        for (int to = 0; to < ranks; to++) fill(piece(work->input, work, to), count, mark(rank, to));
    }
}

static inline void call(const Work *work) {
    const MPI_Comm all = MPI_COMM_WORLD;
    const MPI_Datatype type = MPI_FLOAT;
    float *in = work->input, *out = work->output;
    int count = work->count;
    switch (work->form) {
    case ALLREDUCE: MPI_Allreduce(MPI_IN_PLACE, out, count, type, MPI_SUM, all); break;
    case BROADCAST: MPI_Bcast(out, count, type, 0, all); break;
    case ALLGATHER: MPI_Allgather(in, count, type, out, count, type, all); break;
    case ALLGATHER_IN_PLACE: MPI_Allgather(MPI_IN_PLACE, 0, type, out, count, type, all); break;
    case ALLTOALL: MPI_Alltoall(in, count, type, out, count, type, all); break;
    case ALLTOALL_IN_PLACE: MPI_Alltoall(MPI_IN_PLACE, 0, type, out, count, type, all); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, count, type, MPI_SUM, all); break;
    case REDUCE_SCATTER_IN_PLACE: MPI_Reduce_scatter_block(MPI_IN_PLACE, out, count, type, MPI_SUM, all); break;
    case COPY: memcpy(out, in, count * sizeof(float)); break;
    default: MPI_Reduce_scatter(in, out, work->counts, type, MPI_SUM, all);
    }
}

static void verify(const Work *work, int calls) {
    int count = work->count;
    double mean_rank = (ranks - 1) / 2.0;
    switch (work->form) {
    case ALLREDUCE: check(work->output, count, mark(0, 0) + mean_rank, calls); break;
    case COPY:
    case BROADCAST: check(work->output, count, mark(0, 0), 0); break;
    case ALLGATHER:
    case ALLGATHER_IN_PLACE:
        for (int from = 0; from < ranks; from++)
            check(piece(work->output, work, from), count, mark(from, 0), 0);
        break;
    case ALLTOALL:
    case ALLTOALL_IN_PLACE: {
        int undone = work->form == ALLTOALL_IN_PLACE && calls % 2 == 0;
        for (int peer = 0; peer < ranks; peer++)
            check(piece(work->output, work, peer), count,
                  undone ? mark(rank, peer) : mark(peer, rank), 0);
        break;
    }
    default:
        /* In place, MPI may overwrite the input, so only a first call has a known result. */
        if (work->form != REDUCE_SCATTER_IN_PLACE || calls == 1)
            check(work->output, count, mark(0, rank) + mean_rank, 1);
    }
}

/* Fills, times `calls` calls, checks every element; returns seconds. */
static double burst(const Work *work, int calls) {
    prepare(work);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int made = 0; made < calls; made++) call(work);
    double seconds = MPI_Wtime() - start;
    MPI_Barrier(MPI_COMM_WORLD); /* checking must not take a core from a rank on the clock */
    verify(work, calls);
    return seconds;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Returns the median time of one call, in seconds. */
static double measure(const Work *work, int repeats, double repeat_seconds) {
    int bits = 1;
    while (1 << bits < ranks) bits++;
    int max_burst = is_fresh ? 1 : 200 / bits;

    burst(work, 1);
    burst(work, 2); /* connections and page faults */
    double estimate = slowest(burst(work, 3)) / 3;
    if (estimate < 1e-4 && !is_fresh) estimate = slowest(burst(work, max_burst)) / max_burst;
    int wanted = (int)(repeat_seconds / estimate);
    if (wanted < 3) wanted = 3;
    int calls = min(wanted, max_burst);
    int bursts = wanted / calls;

    double means[MAX_REPEATS];
    for (int repeat = 0; repeat < repeats; repeat++) {
        double seconds = 0;
        for (int b = 0; b < bursts; b++) seconds += burst(work, calls);
        means[repeat] = slowest(seconds / (bursts * calls));
    }
    qsort(means, repeats, sizeof *means, ascending);
    return means[repeats / 2];
}

/* Name and version of the library that was really loaded, safe to put in a JSON string. */
static const char *library(void) {
    static char text[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Get_library_version(text, &length);
    text[strcspn(text, ",\n\"\\")] = '\0';
    for (char *tab; (tab = strchr(text, '\t'));) *tab = ' ';
    return text;
}

/* Pages that a form does not touch cost nothing. */
static void *allocate(size_t bytes) {
    void *data = NULL;
    if (posix_memalign(&data, 4096, bytes)) die("out of memory");
    return data;
}

static void report(Form form, size_t size, int repeats, double repeat_seconds) {
    int pieces = form == ALLREDUCE || form == BROADCAST || form == COPY ? 1 : ranks;
    int count = (int)(size / sizeof(float) / pieces);
    if (count == 0) count = 1;
    size_t bytes = sizeof(float) * pieces * count;
    Work work = {form, count, allocate(ranks * sizeof(int)), allocate(bytes), allocate(bytes)};
    for (int peer = 0; peer < ranks; peer++) work.counts[peer] = count;
    double seconds = measure(&work, repeats, repeat_seconds);
    if (rank == 0) {
        printf("{\"library\": \"%s\", \"form\": \"%s\", \"ranks\": %d, \"bytes\": %zu, "
               "\"time_us\": %.4f}\n",
               library(), FORMS[form], ranks, bytes, seconds * 1e6);
        fflush(stdout);
    }
    free(work.counts);
    free(work.input);
    free(work.output);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    is_fresh = env_int("FRESH", 0);
    int repeats = env_int("REPEATS", 7);
    double repeat_seconds = env_int("REPEAT_MS", 60) / 1e3;
    if (repeats < 1 || repeats > MAX_REPEATS) die("REPEATS must be 1 to 101");

    Form form = ALLREDUCE;
    for (int arg = 1; arg < argc; arg++) {
        Form named = 0;
        while (named < FORM_COUNT && strcmp(argv[arg], FORMS[named])) named++;
        if (named < FORM_COUNT) form = named;
        else report(form, parse_size(argv[arg]), repeats, repeat_seconds);
    }
    MPI_Finalize();
    return 0;
}
