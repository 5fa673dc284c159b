// The packing kernel's own source, built for the CPU. The test double calls `launch` in place of
// its model.
#include <cstring>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)

static thread_local struct { unsigned x; } blockIdx, threadIdx;

#include "../../crates/halay-cuda/kernel/pack.cu"

extern "C" void launch(const Launch *parameter, unsigned blocks, unsigned threads) {
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) halay_pack(*parameter);
    }
}
