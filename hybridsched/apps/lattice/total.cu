// One block adds the sums of a launch's blocks in a fixed order, so the bits repeat. The mirror
// of the board is in the host's memory.

extern "C" __global__ void __launch_bounds__(THREADS)
total(double2* board, double2* mirror, const double2* block_sums, int blocks, int slot) {
    double2 sums[SUMS] = {};
#pragma unroll 4
    for (int block = threadIdx.x; block < blocks; block += THREADS)
#pragma unroll
        for (int n = 0; n < SUMS; ++n)
            sums[n] = add_scaled(sums[n], 1.0, block_sums[block * SUMS + n]);
    add_threads(sums);
    if (threadIdx.x) return;
#pragma unroll
    for (int n = 0; n < SUMS; ++n) board[slot + n] = mirror[slot + n] = sums[n];
}
