// Sums over a whole launch, which stay on the GPU for the kernels that follow. Board in gpu.py
// is the other side. gpu_source.py defines THREADS and SUMS.

template <class Pair> INLINE void add_dot(double2& sum, Pair u, Pair v) {
    sum = add_product(sum, conjugate(converted<double2>(u)), converted<double2>(v));
}

template <class Pair> INLINE void add_norm(double2& sum, Pair v) {
    const double2 wide = converted<double2>(v);
    sum.x = sum.x + wide.x * wide.x + wide.y * wide.y;
}

// A constant times some of the board's sums. Each byte of `factors` is four times a slot, plus 1
// to divide and 2 to conjugate. Zero over zero is zero.
INLINE double2 coefficient(double2 value, unsigned long long factors, const double2* board) {
    for (; factors && (value.x || value.y); factors >>= 8) {
        double2 factor = board[(factors & 255) >> 2];
        if (factors & 2) factor = conjugate(factor);
        if (factors & 1) {
            const double scale = 1 / (factor.x * factor.x + factor.y * factor.y);
            factor = double2{scale * factor.x, -scale * factor.y};
        }
        value = add_product(double2{}, value, factor);
    }
    return value;
}

#if SUMS

// The totals are the first thread's.
INLINE void add_threads(double2 (&sums)[SUMS]) {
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
    if (threadIdx.x) return;
#pragma unroll
    for (int n = 0; n < SUMS; ++n)
        for (int warp = 1; warp < THREADS / 32; ++warp)
            sums[n] = add_scaled(sums[n], 1.0, warp_sums[n][warp]);
}

INLINE void post(double2 (&sums)[SUMS], double2* block_sums, unsigned block) {
    add_threads(sums);
    if (threadIdx.x) return;
#pragma unroll
    for (int n = 0; n < SUMS; ++n) block_sums[block * SUMS + n] = sums[n];
}

#endif
