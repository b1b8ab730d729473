// One pass over flat vectors. gpu_source.py defines THREADS, WIDTH, SUMS, PARAMETERS, and the
// statements LOADS, BODY (for the element k of a group) and STORES.

template <class Pair> struct alignas(WIDTH * sizeof(Pair)) Group {
    Pair at[WIDTH];
};

// Each block leaves its own sums, which the host adds in order, so their bits repeat.
extern "C" __global__ void __launch_bounds__(THREADS)
formula(double2* block_sums, long long groups, PARAMETERS) {
#if SUMS
    double2 sums[SUMS] = {};
#endif
    const long long stride = static_cast<long long>(gridDim.x) * THREADS;
    for (long long i = static_cast<long long>(blockIdx.x) * THREADS + threadIdx.x; i < groups;
         i += stride) {
        LOADS
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            BODY
        }
        STORES
    }
#if SUMS
    __shared__ double2 warp_sums[SUMS][THREADS / 32];
#pragma unroll
    for (int n = 0; n < SUMS; ++n) {
#pragma unroll
        for (int distance = 16; distance; distance /= 2) {
            sums[n].x += __shfl_xor_sync(~0u, sums[n].x, distance);
            sums[n].y += __shfl_xor_sync(~0u, sums[n].y, distance);
        }
        if (threadIdx.x % 32 == 0) warp_sums[n][threadIdx.x / 32] = sums[n];
    }
    __syncthreads();
    if (threadIdx.x >= SUMS) return;
    double2 total{};
    for (int warp = 0; warp < THREADS / 32; ++warp)
        total = add_scaled(total, 1.0, warp_sums[threadIdx.x][warp]);
    block_sums[blockIdx.x * SUMS + threadIdx.x] = total;
#endif
}
