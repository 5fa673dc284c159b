/* The header of release 0.1.0, without its comments and with one line to a function.
 * Frozen: programs that were compiled against it must run on every later library. */
#ifndef HALAY_H
#define HALAY_H
#include <stdbool.h>
#include <stdint.h>
#define HALAY_OPTIONS_INIT {sizeof(halay_options), 1.0, 1.0, 0, 0, 0}
typedef int32_t halay_status;
typedef struct halay_setting {
    const char *name;
    const char *value;
} halay_setting;
typedef uint64_t halay_set;
typedef int32_t halay_type;
typedef int32_t halay_op;
typedef struct halay_shape {
    const uint64_t *dimensions;
    uint64_t count;
} halay_shape;
typedef struct halay_options {
    uint64_t size;
    double prescale;
    double postscale;
    const struct halay_shape *shapes;
    halay_type compression;
    int32_t priority;
} halay_options;
typedef struct halay_buffer {
    void *data;
    uint64_t count;
    const uint64_t *rows;
    uint64_t handle;
} halay_buffer;
typedef uint64_t halay_pending;
#define HALAY_OK 0
#define HALAY_ERROR_SETTING 1
#define HALAY_ERROR_START 2
#define HALAY_ERROR_INVALID_CALL 3
#define HALAY_ERROR_MISMATCH 4
#define HALAY_ERROR_PEER_LOST 5
#define HALAY_ERROR_PEER_LEFT 6
#define HALAY_ERROR_TIMEOUT 7
#define HALAY_ERROR_SHUT_DOWN 8
#define HALAY_ERROR_SYSTEM 9
#define HALAY_ERROR_NOT_FINITE 10
#define HALAY_ERROR_VALUE 11
#define HALAY_ERROR_DEVICE 12
#define HALAY_ERROR_CHECKPOINT 13
#define HALAY_ERROR_HANDLE 14
#define HALAY_ERROR_INTERNAL 15
#define HALAY_ERROR_OTHER 16
#define HALAY_F16 101
#define HALAY_BF16 102
#define HALAY_F32 103
#define HALAY_F64 104
#define HALAY_I8 105
#define HALAY_U8 106
#define HALAY_I16 107
#define HALAY_U16 108
#define HALAY_I32 109
#define HALAY_U32 110
#define HALAY_I64 111
#define HALAY_U64 112
#define HALAY_SUM 201
#define HALAY_PRODUCT 202
#define HALAY_MIN 203
#define HALAY_MAX 204
#define HALAY_AVERAGE 205
#define HALAY_ADASUM 206
#ifdef __cplusplus
extern "C" {
#endif
const char *halay_error_message(void);
int32_t halay_error_rank(void);
const char *halay_status_name(halay_status status);
const char *halay_version(void);
halay_status halay_init(const struct halay_setting *settings, uint64_t setting_count, halay_set *world);
halay_status halay_shutdown(halay_set world);
halay_status halay_rank(halay_set set, int32_t *rank);
halay_status halay_size(halay_set set, int32_t *size);
halay_status halay_local_rank(halay_set world, int32_t *rank);
halay_status halay_local_size(halay_set world, int32_t *size);
halay_status halay_host_of(halay_set world, int32_t rank, int32_t *host);
halay_status halay_world_rank(halay_set set, int32_t rank, int32_t *world_rank);
halay_status halay_set_create(halay_set world, const int32_t *ranks, uint64_t rank_count, halay_set *set);
halay_status halay_set_remove(halay_set set);
halay_status halay_join(halay_set set, int32_t *last);
halay_status halay_allreduce(halay_set set, const void *input, void *output, uint64_t count, halay_type type, halay_op op, const struct halay_options *options);
halay_status halay_reduce(halay_set set, void *buffer, uint64_t count, halay_type type, halay_op op, int32_t root, const struct halay_options *options);
halay_status halay_reduce_scatter(halay_set set, const void *input, uint64_t count, void *output, uint64_t output_count, halay_type type, halay_op op, const struct halay_options *options);
halay_status halay_barrier(halay_set set);
halay_status halay_broadcast(halay_set set, void *buffer, uint64_t count, halay_type type, int32_t root, const struct halay_options *options);
halay_status halay_allgather(halay_set set, const void *input, void *output, uint64_t count, halay_type type, const struct halay_options *options);
halay_status halay_gather(halay_set set, const void *input, void *output, uint64_t count, halay_type type, int32_t root, const struct halay_options *options);
halay_status halay_scatter(halay_set set, const void *input, void *output, uint64_t count, halay_type type, int32_t root, const struct halay_options *options);
halay_status halay_alltoall(halay_set set, const void *input, void *output, uint64_t count, halay_type type, const struct halay_options *options);
halay_status halay_allgatherv(halay_set set, const void *input, uint64_t count, halay_type type, const struct halay_options *options, struct halay_buffer *result);
halay_status halay_gatherv(halay_set set, const void *input, uint64_t count, halay_type type, int32_t root, const struct halay_options *options, struct halay_buffer *result);
halay_status halay_alltoallv(halay_set set, const void *input, uint64_t count, halay_type type, const uint64_t *splits, const struct halay_options *options, struct halay_buffer *result);
halay_status halay_scatterv(halay_set set, const void *input, uint64_t count, halay_type type, const uint64_t *splits, int32_t root, const struct halay_options *options, struct halay_buffer *result);
halay_status halay_send(halay_set set, const void *input, uint64_t count, halay_type type, int32_t to, const struct halay_options *options);
halay_status halay_receive(halay_set set, void *output, uint64_t count, halay_type type, int32_t from, const struct halay_options *options);
halay_status halay_send_receive(halay_set set, const void *input, uint64_t count, int32_t to, void *output, uint64_t output_count, int32_t from, halay_type type, const struct halay_options *options);
halay_status halay_submit_allreduce(halay_set set, const char *name, const void *input, void *output, uint64_t count, halay_type type, halay_op op, const struct halay_options *options, halay_pending *pending);
halay_status halay_submit_broadcast(halay_set set, const char *name, void *buffer, uint64_t count, halay_type type, int32_t root, const struct halay_options *options, halay_pending *pending);
halay_status halay_submit_allgatherv(halay_set set, const char *name, const void *input, uint64_t count, halay_type type, const struct halay_options *options, halay_pending *pending);
halay_status halay_submit_alltoallv(halay_set set, const char *name, const void *input, uint64_t count, halay_type type, const uint64_t *splits, const struct halay_options *options, halay_pending *pending);
halay_status halay_submit_reduce_scatter(halay_set set, const char *name, const void *input, uint64_t count, halay_type type, halay_op op, const struct halay_options *options, halay_pending *pending);
halay_status halay_submit_barrier(halay_set set, const char *name, const struct halay_options *options, halay_pending *pending);
halay_status halay_submit_grouped_allreduce(halay_set set, const char *name, void *const *buffers, const uint64_t *counts, uint64_t group_size, halay_type type, halay_op op, const struct halay_options *options, halay_pending *pending);
halay_status halay_submit_grouped_allgatherv(halay_set set, const char *name, const void *const *inputs, const uint64_t *counts, uint64_t group_size, halay_type type, const struct halay_options *options, halay_pending *pending);
halay_status halay_submit_grouped_reduce_scatter(halay_set set, const char *name, const void *const *inputs, const uint64_t *counts, uint64_t group_size, halay_type type, halay_op op, const struct halay_options *options, halay_pending *pending);
halay_status halay_wait(halay_pending pending, struct halay_buffer *results, uint64_t result_count);
halay_status halay_is_done(halay_pending pending, bool *done);
halay_status halay_alloc(halay_set world, uint64_t count, halay_type type, struct halay_buffer *buffer);
halay_status halay_free(uint64_t handle);
#ifdef __cplusplus
}
#endif
#endif
