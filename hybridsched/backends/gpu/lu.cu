// One narrow panel of LU with partial pivoting, on one cluster of blocks (Hopper).
// Macros: REAL, IS_COMPLEX, WIDTH (columns of a panel), ROWS (of each thread), THREADS, MOST_BLOCKS.
//
// Rows stay in registers and only exchange their positions. For each column every block sends its
// best row into the shared memory of all the others, so that a column costs one crossing.

typedef long long Index;

#if IS_COMPLEX
struct alignas(2 * sizeof(REAL)) T {
    REAL re, im;
};
__device__ inline REAL magnitude(T x) { return fabs(x.re) + fabs(x.im); }  // as LAPACK's
__device__ inline T less_product(T c, T a, T b) {
    return {fma(a.im, b.im, fma(-a.re, b.re, c.re)), fma(-a.im, b.re, fma(-a.re, b.im, c.im))};
}
// A power of two near 1 / size, which is itself a normal number.
__device__ inline float unit_of(float size) {
    return __int_as_float(max(0x7f000000 - (__float_as_int(size) & 0x7f800000), 0x00800000));
}
__device__ inline double unit_of(double size) {
    return __hiloint2double(max(0x7fe00000 - (__double2hiint(size) & 0x7ff00000), 0x00100000), 0);
}
// The divisor is scaled first, so that its square neither overflows nor vanishes.
__device__ inline T quotient(T x, T by) {
    const REAL scale = unit_of(fmax(fabs(by.re), fabs(by.im))), re = by.re * scale, im = by.im * scale;
    const REAL inverse = 1 / (re * re + im * im);
    x = {x.re * scale, x.im * scale};
    return {(x.re * re + x.im * im) * inverse, (x.im * re - x.re * im) * inverse};
}
#else
typedef REAL T;
__device__ inline REAL magnitude(T x) { return fabs(x); }
__device__ inline T less_product(T c, T a, T b) { return fma(-a, b, c); }
__device__ inline T quotient(T x, T by) { return x / by; }
#endif

constexpr int WARPS = THREADS / 32;
constexpr unsigned ALL = 0xffffffff, NOWHERE = 0x7fffffff;

// A magnitude's bits order as it does, with NaN first, so that NaN reaches the diagonal.
struct alignas(16) Bid {
    unsigned high, low, position, origin;
};
struct alignas(16) Offer {
    Bid bid;
    T row[WIDTH];
};
constexpr int PIECES = sizeof(Offer) / 16;

__device__ inline Bid bid_of(float size, unsigned position, unsigned origin) {
    return {__float_as_uint(size) & NOWHERE, 0, position, origin};
}
__device__ inline Bid bid_of(double size, unsigned position, unsigned origin) {
    return {__double2hiint(size) & NOWHERE, (unsigned)__double2loint(size), position, origin};
}
__device__ inline bool beats(const Bid& a, const Bid& b) {
    if (a.high != b.high) return a.high > b.high;
    return a.low != b.low ? a.low > b.low : a.position < b.position;
}

// The lane with the best bid. A tie goes to the first position, as in LAPACK.
__device__ inline int best_lane(const Bid& bid) {
    bool leads = bid.high == __reduce_max_sync(ALL, bid.high);
    unsigned leaders = __ballot_sync(ALL, leads);
    if (leaders & (leaders - 1)) {
        leads &= bid.low == __reduce_max_sync(ALL, leads ? bid.low : 0);
        leads &= bid.position == __reduce_min_sync(ALL, leads ? bid.position : ALL);
        leaders = __ballot_sync(ALL, leads);
    }
    return __ffs(leaders) - 1;
}

__device__ inline int best_of(const Offer* offers, int count) {
    Bid bid = {0, 0, NOWHERE, 0};
    if (threadIdx.x % 32 < count) bid = offers[threadIdx.x % 32].bid;
    return best_lane(bid);
}

__device__ inline unsigned shared_address(const void* pointer) {
    return (unsigned)__cvta_generic_to_shared(pointer);
}
__device__ inline void send(uint4 piece, const void* to, const void* barrier, unsigned block) {
    asm volatile(
        "{.reg .b32 to, barrier;\n"
        "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [to], {%3, %4, %5, %6}, [barrier];}" ::"r"(shared_address(to)),
        "r"(shared_address(barrier)), "r"(block), "r"(piece.x), "r"(piece.y), "r"(piece.z),
        "r"(piece.w)
        : "memory");
}
__device__ inline void expect(const void* barrier, unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(bytes)
                 : "memory");
}
__device__ inline void await(const void* barrier, unsigned phase) {
    unsigned has_ended;
    do {
        asm volatile(
            "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
            "selp.u32 %0, 1, 0, p;}"
            : "=r"(has_ended)
            : "r"(shared_address(barrier)), "r"(phase)
            : "memory");
    } while (!has_ended);
}

// Factors the columns from `start`, swaps the rows of all others, and solves for the rows of U up
// to the column `stop`. The grid is one cluster.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
lu_panel(T* matrix, Index pitch, int rows, int columns, int start, int stop, int* pivots) {
    extern __shared__ uint4 dynamic[];
    __shared__ Offer offers[2][WARPS], inbox[2][MOST_BLOCKS];  // columns use the two in turn
    __shared__ unsigned long long barriers[2];
    __shared__ int sources[WIDTH], targets[WIDTH];

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, blocks = gridDim.x;
    const int height = rows - start, width = min(WIDTH, stop - start);
    T* const top = matrix + start * pitch;
    // Rows enter and leave through these, so that global memory is met along its rows.
    T(*const tiles)[32][WIDTH + 1] = (T(*)[32][WIDTH + 1])dynamic + warp * ROWS;

    if (threadIdx.x == 0) {
        for (auto& barrier : barriers)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(&barrier)));
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");

    const int first = blockIdx.x * THREADS + threadIdx.x, apart = blocks * THREADS;
    T a[ROWS][WIDTH];
    unsigned position[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        position[r] = first + r * apart < height ? first + r * apart : NOWHERE;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            const int row = first - lane + r * apart + (32 * i + lane) / WIDTH, c = lane % WIDTH;
            a[r][i] = row < height && c < width ? top[row * pitch + start + c] : T{};
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
#pragma unroll
        for (int i = 0; i < WIDTH; i++) tiles[r][(32 * i + lane) / WIDTH][lane % WIDTH] = a[r][i];
        __syncwarp();
#pragma unroll
        for (int c = 0; c < WIDTH; c++) a[r][c] = tiles[r][lane][c];
    }
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");

    // Lane i follows where the panel's row i goes, and which row takes its place.
    unsigned target = lane, source = lane, pivot = lane;
#pragma unroll 1
    for (unsigned j = 0; j < width; j++) {  // rows shift left, so column j is always the first
        const int turn = j % 2;
        if (threadIdx.x == 0 && blocks > 1) expect(&barriers[turn], blocks * sizeof(Offer));
        Bid own = {0, 0, NOWHERE, 0};
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const Bid bid = bid_of(magnitude(a[r][0]), position[r], first + r * apart);
            if (position[r] >= j && position[r] != NOWHERE && (!r || beats(bid, own))) own = bid;
        }
        if (lane == best_lane(own)) {
            Offer& offer = offers[turn][warp];
            offer.bid = own;
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                if (ROWS == 1 || own.origin == first + r * apart)
#pragma unroll
                    for (int c = 0; c < WIDTH; c++) offer.row[c] = a[r][c];
        }
        __syncthreads();
        const Offer* best = &offers[turn][best_of(offers[turn], WARPS)];
        if (blocks > 1) {
            for (int at = threadIdx.x; at < blocks * PIECES; at += THREADS) {
                uint4* const to = (uint4*)&inbox[turn][blockIdx.x] + at % PIECES;
                send(((const uint4*)best)[at % PIECES], to, &barriers[turn], at / PIECES);
            }
            await(&barriers[turn], j / 2 % 2);
            __syncwarp();
            best = &inbox[turn][best_of(inbox[turn], blocks)];
        }
        const Offer& won = *best;
        const Bid bid = won.bid;
        auto swapped = [&](unsigned at) { return at == bid.position ? j : at == j ? bid.position : at; };
        target = swapped(target);
        if (lane == j) source = bid.origin, pivot = bid.position;
        T factor[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            position[r] = swapped(position[r]);
            const bool is_below = position[r] > j && (bid.high | bid.low);
            const T ratio = quotient(a[r][0], won.row[0]);
            factor[r] = is_below ? ratio : T{};
            tiles[r][lane][j] = is_below ? ratio : a[r][0];
        }
#pragma unroll
        for (int c = 1; c < WIDTH; c++) {
            const T above = won.row[c];
#pragma unroll
            for (int r = 0; r < ROWS; r++) a[r][c - 1] = less_product(a[r][c], factor[r], above);
        }
    }

    if (threadIdx.x < width) {
        sources[lane] = source, targets[lane] = target;
        if (blockIdx.x == 0) pivots[start + lane] = start + pivot;
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < ROWS; r++)
#pragma unroll 8
        for (int i = 0; i < WIDTH; i++) {
            const int own = (32 * i + lane) / WIDTH, c = lane % WIDTH;
            const unsigned row = __shfl_sync(ALL, position[r], own);
            if (row != NOWHERE && c < width) top[row * pitch + start + c] = tiles[r][own][c];
        }
    asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
    asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");

    // The columns to solve for come first, so that few blocks need the panel's triangle.
    const int next = start + width, solved = stop - next;
    T(*const lower)[WIDTH] = (T(*)[WIDTH])dynamic;
    if (blockIdx.x * THREADS < solved)
        for (int at = threadIdx.x; at < WIDTH * WIDTH; at += THREADS)
            lower[at / WIDTH][at % WIDTH] = top[at / WIDTH * pitch + start + at % WIDTH];
    __syncthreads();
    for (int at = first; at < columns - width; at += apart) {
        T* const column = top + (next + at < columns ? next + at : next + at - columns);
        T risen[WIDTH], sunk[WIDTH];
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            risen[i] = i < width ? column[sources[i] * pitch] : T{};
            sunk[i] = i < width && targets[i] >= width ? column[i * pitch] : T{};
        }
        if (at < solved)
#pragma unroll
            for (int i = 1; i < WIDTH; i++)
#pragma unroll
                for (int c = 0; c < i; c++) risen[i] = less_product(risen[i], lower[i][c], risen[c]);
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            if (i < width) column[i * pitch] = risen[i];
            if (i < width && targets[i] >= width) column[targets[i] * pitch] = sunk[i];
        }
    }
}
