// One pass over flat vectors. gpu_source.py defines WIDTH, COEFFICIENTS, PARAMETERS, and the
// statements PREPARE, LOADS, BODY (for the value k of a group) and STORES.

extern "C" __global__ void __launch_bounds__(THREADS)
formula(const double2* board, double2* block_sums, unsigned groups, int backwards, PARAMETERS) {
#if COEFFICIENTS
    __shared__ double2 coefficients[COEFFICIENTS];
    PREPARE
    __syncthreads();
#endif
#if SUMS
    double2 sums[SUMS] = {};
#endif
    for (unsigned n = blockIdx.x * THREADS + threadIdx.x; n < groups; n += gridDim.x * THREADS) {
        const unsigned i = backwards ? groups - 1 - n : n;
        LOADS
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            BODY
        }
        STORES
    }
#if SUMS
    post(sums, block_sums, blockIdx.x);
#endif
}
