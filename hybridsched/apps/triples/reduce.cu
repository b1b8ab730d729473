// Sums a tile's six products into W, and W into the energy. W exists only in shared memory.
//
// A thread block takes one a, b, c and one triple of occupied blocks I >= J >= K at a time. It holds
// a cube of W for each distinct order of I, J and K; with one occupied block, that is a single cube.
// Macros: OCCUPIED, RANKS, EDGE of a cube, CUBES (1 or 6), GROUPS of EDGE * EDGE threads, THREADS,
// which is those rounded up to whole warps, and the RESIDENT blocks of a multiprocessor.

constexpr int ROW = EDGE | 1;  // odd strides keep transposed stores free of bank conflicts
constexpr int PLANE = (EDGE * ROW) | 1;
constexpr int CUBE = EDGE * PLANE;
constexpr int STEPS = (EDGE + GROUPS - 1) / GROUPS;
constexpr int SQUARE = OCCUPIED * OCCUPIED;

// The n-th entry of the orders 012, 021, 102, 120, 201, 210.
__device__ __forceinline__ constexpr int entry(int order, int n) {
    const int first = order / 2;
    const int lower = first == 0 ? 1 : 0, upper = first == 2 ? 1 : 2;
    return n == 0 ? first : (n == 1) == (order % 2 == 0) ? lower : upper;
}

// Where `value` stands in an order.
__device__ __forceinline__ constexpr int place(int order, int value) {
    return entry(order, 0) == value ? 0 : entry(order, 1) == value ? 1 : 2;
}

// The order that starts with x and y.
__device__ __forceinline__ constexpr int order_of(int x, int y) {
    return 2 * x + (y > 3 - x - y ? 1 : 0);
}

__device__ __forceinline__ constexpr int stride(int axis) {
    return axis == 0 ? PLANE : axis == 1 ? ROW : 1;
}

// In cube s, the virtual orbital number entry(s, n) goes with the occupied block number n.
// Gives the first cube that holds the same elements.
__device__ __forceinline__ int first_equal(int s, const int (&corner)[3]) {
    int found = s;
#pragma unroll
    for (int other = 5; other >= 0; --other) {
        const bool is_equal = corner[place(other, 0)] == corner[place(s, 0)]
                              && corner[place(other, 1)] == corner[place(s, 1)];
        if (is_equal) found = other;  // the third corner follows
    }
    return CUBES == 1 ? 0 : found;
}

// `memory` starts with the orbital energies and the vectors of the disconnected term. `table` has
// four words for each triple of occupied blocks (its corner and its first orbit), four more whose
// last ends the orbits, and then the orbits: i >= j >= k from the corner, in ten bits each.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) reduce_tile(
    const double* __restrict__ memory, const int* __restrict__ table, double* __restrict__ partial,
    long long product0, long long product1, long long product2,
    long long product3, long long product4, long long product5,
    long long pair0, long long pair1, long long pair2,
    long long pair3, long long pair4, long long pair5,
    int start_a, int start_b, int start_c, int count_a, int count_b, int count_c,
    int virtuals, int triples)
{
    extern __shared__ double w[];
    const long long products[6] = {product0, product1, product2, product3, product4, product5};
    const long long pairs[6] = {pair0, pair1, pair2, pair3, pair4, pair5};
    const int start[3] = {start_a, start_b, start_c}, count[3] = {count_a, count_b, count_c};
    const int thread = threadIdx.x;
    const int r = thread % EDGE, q = thread / EDGE % EDGE, group = thread / (EDGE * EDGE);
    const int* orbits = table + 4 * (triples + 1);
    const int items = count_a * count_b * count_c * triples;
    double total = 0;

    for (int item = blockIdx.x; item < items; item += gridDim.x) {
        const int triple = item % triples, point = item / triples;
        const int at[3] = {point / count_c / count_b, point / count_c % count_b, point % count_c};
        const int a = start_a + at[0], b = start_b + at[1], c = start_c + at[2];
        if (a < b || b < c || a == c) continue;  // R vanishes for a = b = c
        int corner[3];
#pragma unroll
        for (int n = 0; n < 3; ++n) corner[n] = CUBES == 1 ? 0 : table[4 * triple + n];

#pragma unroll
        for (int t = 0; t < 6; ++t) {
            // Product t is [x, y, p, z, q, r], where p, q and r go with x, y and z.
            const int x = entry(t, 0), y = entry(t, 1), z = entry(t, 2);
            const int pitch = count[z] * SQUARE;
            const double* product = memory + products[t] + at[z] * SQUARE
                                    + (long long)(at[x] * count[y] + at[y]) * OCCUPIED * pitch;
            double values[CUBES][STEPS];
#pragma unroll
            for (int s = 0; s < CUBES; ++s) {
                const int p0 = corner[place(s, x)];
                const int own_q = corner[place(s, y)] + q, own_r = corner[place(s, z)] + r;
                const bool is_used = group < GROUPS && own_q < OCCUPIED && own_r < OCCUPIED
                                     && first_equal(s, corner) == s;
#pragma unroll
                for (int step = 0; step < STEPS; ++step) {
                    const int p = step * GROUPS + (GROUPS == 1 ? 0 : group);
                    const bool is_inside = is_used && p < EDGE && p0 + p < OCCUPIED;
                    values[s][step] =
                        is_inside ? product[(p0 + p) * pitch + own_q * OCCUPIED + own_r] : 0.0;
                }
            }
            __syncthreads();  // after the loads, so that they travel while slower warps finish
#pragma unroll
            for (int s = 0; s < CUBES; ++s) {
                if (group >= GROUPS || first_equal(s, corner) != s) continue;
#pragma unroll
                for (int step = 0; step < STEPS; ++step) {
                    const int p = step * GROUPS + (GROUPS == 1 ? 0 : group);
                    if (p >= EDGE) continue;
                    double& sum = w[s * CUBE + p * stride(x) + q * stride(y) + r * stride(z)];
                    sum = t == 0 ? values[s][step] : sum + values[s][step];
                }
            }
        }
        __syncthreads();

        const double virtual_energy =
            memory[OCCUPIED + a] + memory[OCCUPIED + b] + memory[OCCUPIED + c];
        const double arrangements = a > b && b > c ? 2.0 : 1.0;  // a third of them
        const int last = table[4 * triple + 7];
        for (int orbit = table[4 * triple + 3] + thread; orbit < last; orbit += THREADS) {
            const int code = orbits[orbit];
            const int local[3] = {code >> 20, (code >> 10) & 1023, code & 1023};
            const int i = corner[0] + local[0], j = corner[1] + local[1], k = corner[2] + local[2];
            double squares = 0, w_sums[2] = {0, 0}, z_sums[2] = {0, 0};  // even and odd orders
#pragma unroll
            for (int s = 0; s < 6; ++s) {
                const int x = entry(s, 0), y = entry(s, 1), z = entry(s, 2);
                const double own_w = w[first_equal(s, corner) * CUBE + local[0] * stride(x)
                                       + local[1] * stride(y) + local[2] * stride(z)];
                double own_z = own_w;
#pragma unroll
                for (int rank = 0; rank < RANKS; ++rank) {
                    auto pair = [&](int m, int n, int row, int column) {
                        const int square = (at[m] * count[n] + at[n]) * RANKS + rank;
                        return (memory + pairs[order_of(m, n)])[square * SQUARE + row * OCCUPIED + column];
                    };
                    auto single = [&](int m, int index) {
                        const int vector = (start[m] + at[m]) * RANKS + rank;
                        return memory[OCCUPIED + virtuals + vector * OCCUPIED + index];
                    };
                    own_z += pair(x, y, i, j) * single(z, k) + pair(x, z, i, k) * single(y, j)
                             + pair(y, z, j, k) * single(x, i);
                }
                const int parity = s == 0 || s == 3 || s == 4 ? 0 : 1;
                squares += own_w * own_z;
                w_sums[parity] += own_w;
                z_sums[parity] += own_z;
            }
            const double term = 3 * squares + (w_sums[0] - 2 * w_sums[1]) * z_sums[0]
                                + (w_sums[1] - 2 * w_sums[0]) * z_sums[1];
            const double weight = i > j && j > k ? arrangements : arrangements / 2;
            total += weight * term / (memory[i] + memory[j] + memory[k] - virtual_energy);
        }
    }

    // No atomics: the same launches always give the same bits.
    for (int step = 16; step > 0; step /= 2) total += __shfl_down_sync(0xffffffffu, total, step);
    __syncthreads();
    if (thread % 32 == 0) w[thread / 32] = total;
    __syncthreads();
    if (thread == 0) {
        for (int warp = 1; warp < THREADS / 32; ++warp) total += w[warp];
        partial[blockIdx.x] += total;
    }
}
