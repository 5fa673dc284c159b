// As much of CUDA's runtime as PyTorch needs for memory, streams and events, over the double of the
// driver. It has no kernels: emulation.py computes in their place.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { TO_GPU = 1, TO_HOST = 2, NOT_SUPPORTED = 801, VERSION = 13000, NON_BLOCKING = 1 };
// Where cudaDeviceProp has what PyTorch reads.
enum { TOTAL_MEMORY = 288, WARP_SIZE = 308, MAJOR = 360, PROPERTIES = 368 };

int cuCtxGetCurrent(uintptr_t *), cuCtxSetCurrent(uintptr_t), cuCtxSynchronize(void);
int cuDeviceGetCount(int *), cuDevicePrimaryCtxRetain(uintptr_t *, int);
int cuDeviceGetAttribute(int *, int, int), cuMemGetInfo_v2(size_t *, size_t *);
int cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *), cuMemHostAlloc(void **, size_t, int);
int cuMemcpyDtoDAsync_v2(void *, const void *, size_t, void *);
int cuMemcpyDtoHAsync_v2(void *, const void *, size_t, void *);
int cuMemcpyHtoDAsync_v2(void *, const void *, size_t, void *);
int cuStreamCreate(void **, int), cuStreamSynchronize(void *), cuStreamWaitEvent(void *, void *, int);
int cuEventCreate(void **, int), cuEventDestroy_v2(void *), cuEventRecord(void *, void *);
int cuEventQuery(void *), cuEventSynchronize(void *);

int cudaGetDevice(int *device) {
    uintptr_t context;
    cuCtxGetCurrent(&context);
    *device = context ? (int)context - 1 : 0;
    return 0;
}

// From CUDA 12, this opens the GPU.
int cudaSetDevice(int device) {
    uintptr_t context;
    cuDevicePrimaryCtxRetain(&context, device);
    return cuCtxSetCurrent(context);
}

// So does any work by a thread that has chosen none.
static int enter(void) {
    uintptr_t context;
    cuCtxGetCurrent(&context);
    return context ? 0 : cudaSetDevice(0);
}

static int give(int *to, int value) {
    *to = value;
    return 0;
}

int cudaGetDeviceProperties(char *properties, int device) {
    (void)device;
    memset(properties, 0, PROPERTIES);
    strcpy(properties, "Test double");
    *(size_t *)(properties + TOTAL_MEMORY) = (size_t)1 << 30;
    return give((int *)(properties + WARP_SIZE), 32) | give((int *)(properties + MAJOR), 9);
}

static int not_supported(void) { return NOT_SUPPORTED; }

int cudaGetDriverEntryPointByVersion(const char *name, void **to, int version, long flags, int *status) {
    (void)version, (void)flags;
    void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    *to = found ? found : (void *)not_supported;
    return status ? give(status, 0) : 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream) {
    return enter() | (kind == TO_GPU    ? cuMemcpyHtoDAsync_v2
                      : kind == TO_HOST ? cuMemcpyDtoHAsync_v2
                                        : cuMemcpyDtoDAsync_v2)(to, from, bytes, stream);
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return give(least, 0) | give(greatest, -1); }
int cudaDeviceGetAttribute(int *to, int which, int device) { return cuDeviceGetAttribute(to, which, device) && give(to, 0); }
int cudaDeviceSynchronize(void) { return enter() || cuCtxSynchronize(); }
int cudaDriverGetVersion(int *version) { return give(version, VERSION); }
int cudaRuntimeGetVersion(int *version) { return give(version, VERSION); }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cudaGetLastError(void) { return 0; }
int cudaPeekAtLastError(void) { return 0; }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return give(mode, 0); }
const char *cudaGetErrorString(void) { return "an error of the double's"; }

int cudaMalloc(void **to, size_t bytes) { return enter() || cuMemAlloc_v2(to, bytes); }
int cudaHostAlloc(void **to, size_t bytes, int flags) { return enter() || cuMemHostAlloc(to, bytes, flags); }
int cudaFree(void *address) { return cudaDeviceSynchronize() || (address && cuMemFree_v2(address)); }
int cudaFreeHost(void *address) { return cudaFree(address); }
int cudaPointerGetAttributes(int *kind) { return give(kind, 0); }
int cudaMemGetInfo(size_t *room, size_t *total) { return enter() || cuMemGetInfo_v2(room, total); }

int cudaStreamCreateWithPriority(void **to) { return enter() || cuStreamCreate(to, NON_BLOCKING); }
int cudaStreamSynchronize(void *stream) { return enter() || cuStreamSynchronize(stream); }
int cudaStreamWaitEvent(void *stream, void *event) { return enter() || cuStreamWaitEvent(stream, event, 0); }
int cudaStreamIsCapturing(void *stream, int *status) { return (void)stream, give(status, 0); }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return (void)stream, give(status, 0); }

int cudaEventCreateWithFlags(void **to) { return enter() || cuEventCreate(to, 0); }
int cudaEventDestroy(void *event) { return cuEventDestroy_v2(event); }
int cudaEventRecord(void *event, void *stream) { return enter() || cuEventRecord(event, stream); }
int cudaEventRecordWithFlags(void *event, void *stream) { return cudaEventRecord(event, stream); }
int cudaEventQuery(void *event) { return cuEventQuery(event); }
int cudaEventSynchronize(void *event) { return cuEventSynchronize(event); }
int cudaEventElapsedTime(float *ms) { return *ms = 0, 0; }

// PyTorch's libraries register their kernels as they load.
void **__cudaRegisterFatBinary(void) { return calloc(1, sizeof(void *)); }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}
