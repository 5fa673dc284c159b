/* Assertions for the tests in C. Each ends the rank, which fails the job. */
#include <halay.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == HALAY_OK)
/* The call returns `code`, with `words` in its message. */
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(halay_error_message(), words))
#define INVALID(call, words) FAILS(call, HALAY_ERROR_INVALID_CALL, words)
#define SPENT(call) FAILS(call, HALAY_ERROR_HANDLE, "is not the handle of")
/* The memory at `found` starts with these elements. */
#define HOLDS(type, found, ...) \
    CHECK(memcmp(found, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})) == 0)
/* A halay_buffer has just these elements. It is then freed. */
#define YIELDS(type, buffer, ...)                                                \
    do {                                                                         \
        CHECK((buffer).count == sizeof((type[]){__VA_ARGS__}) / sizeof(type));   \
        HOLDS(type, (buffer).data, __VA_ARGS__);                                 \
        OK(halay_free((buffer).handle));                                         \
    } while (0)
#define RUN(test) (test(), passed(#test))

static halay_set world;
static int32_t rank;

static inline void check(bool holds, const char *condition, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: rank %d: failed: %s\n  the last error: %s\n", file, line, rank,
                condition, halay_error_message());
        _Exit(1);
    }
}

static inline void passed(const char *test) {
    if (rank == 0) printf("test %s ... ok\n", test);
}

static inline void start(int32_t ranks, const halay_setting *settings, uint64_t setting_count) {
    int32_t size;
    OK(halay_init(settings, setting_count, &world));
    OK(halay_rank(world, &rank));
    OK(halay_size(world, &size));
    CHECK(size == ranks);
}
