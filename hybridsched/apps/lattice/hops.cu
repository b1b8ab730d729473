// The hops onto one parity, a site for each thread.
//
// gpu_source.py defines: real and pair, the cells Cell and LinkCell, WILSON, CORNERS, NEAR_COLUMNS,
// FAR_COLUMNS, HAS_GHOSTS, MODE with its values, SUMS and BLOCKS.

constexpr int COMPONENTS = WILSON ? 12 : 3, FACES = 8, HOPS = WILSON ? FACES : 2 * FACES;
constexpr int GHOST_CELLS = CELLS<WILSON ? 6 : 3, Cell>, GHOST_VALUES = GHOST_CELLS * VALUES<Cell>;

// An entry of the table is twice the neighbour's number or a ghost's complement, plus 1 where the
// link is minus an SU(3) matrix. A ghost is the start of a site's values, and the rest are zeros.
INLINE void load_neighbour(pair (&values)[COMPONENTS], int entry, const Cell* source,
                           const Cell* ghosts) {
    const bool is_ghost = HAS_GHOSTS && entry < 0;
    const Cell* cells = is_ghost ? record<GHOST_CELLS>(ghosts, ~entry >> 1)
                                 : record<CELLS<COMPONENTS, Cell>>(source, entry >> 1);
#pragma unroll
    for (int i = 0; i < COMPONENTS; ++i) values[i] = pair{};
#pragma unroll
    for (int i = 0; i < CELLS<COMPONENTS, Cell>; ++i)
        if (i < GHOST_CELLS || !is_ghost) read<false>(values + i * VALUES<Cell>, cells + i * TILE);
}

template <int COLUMNS> using Links = Stream<FACES * 3 * COLUMNS, pair, LinkCell>;

// By column and row.
template <int COLUMNS>
INLINE void load_link(pair (&link)[3][3], Links<COLUMNS>& links, int face, int entry, real third) {
#pragma unroll
    for (int i = 0; i < 3 * COLUMNS; ++i) link[i / 3][i % 3] = links.at(3 * COLUMNS * face + i);
    if (COLUMNS == 3) return;
    const real factor = entry & 1 ? -third : third;
#pragma unroll
    for (int row = 0; row < 3; ++row) {
        const int ahead = (row + 1) % 3, behind = (row + 2) % 3;
        pair cross = add_product(pair{}, link[0][ahead], link[1][behind]);
        cross = add_product(cross, turned(link[0][behind], 2), link[1][ahead]);
        link[2][row] = pair{factor * cross.x, -factor * cross.y};
    }
}

#if WILSON

// With gamma = [[0, B], [B', 0]], where B' is the adjoint, (1 + s gamma) of an upper part u and a
// lower part l is h = u + s B l above and s B' h below. Each row of B has just a power of i.
INLINE int corner(int face, int spin) { return (CORNERS >> (4 * (face / 2 * 2 + spin))) & 15; }
INLINE int partner(int face, int i) { return 6 + i / 2 * 2 + (corner(face, i % 2) >> 2); }
INLINE int power(int face, int i) { return corner(face, i % 2) & 3; }

// A ghost is h already. Packing knows its face only when it runs, and an index that depended on
// it would move the spinor out of the registers.
INLINE void project(pair* half, const pair (&spinor)[12], int face, real sign) {
    const real s = face % 2 ? sign : -sign;
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        const pair first = spinor[6 + i / 2 * 2], second = spinor[7 + i / 2 * 2];
        const bool is_second = partner(face, i) % 2;
        const pair lower{is_second ? second.x : first.x, is_second ? second.y : first.y};
        half[i] = add_scaled(spinor[i], s, turned(lower, power(face, i)));
    }
}

INLINE void add_hop(pair (&sums)[12], const pair (&link)[3][3], const pair (&spinor)[12], int face,
                    real sign) {
    const real s = face % 2 ? sign : -sign;
    pair half[6];
    project(half, spinor, face, sign);
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        pair moved{};
#pragma unroll
        for (int column = 0; column < 3; ++column)
            moved = add_product(moved, link[column][i / 2], half[2 * column + i % 2]);
        pair& lower = sums[partner(face, i)];
        sums[i] = add_scaled(sums[i], real(1), moved);
        lower = add_scaled(lower, s, turned(moved, 4 - power(face, i)));
    }
}

// The packing is that of clover.py, in which the two blocks take turns.
INLINE void apply_clover(pair (&spinor)[12], const Cell* clover, int site) {
    Stream<36, pair, Cell> blocks(clover, site);
    pair sums[12];
#pragma unroll
    for (int n = 0; n < 6; ++n) {
        const pair diagonal = blocks.at(n);
        const int i = n % 2 * 6 + n / 2 * 2;
        sums[i] = pair{diagonal.x * spinor[i].x, diagonal.x * spinor[i].y};
        sums[i + 1] = pair{diagonal.y * spinor[i + 1].x, diagonal.y * spinor[i + 1].y};
    }
#pragma unroll
    for (int n = 0; n < 72; ++n) {
        const int row = n / 12, column = n / 2 % 6, i = n % 2 * 6 + row, j = n % 2 * 6 + column;
        if (column >= row) continue;
        const pair element = blocks.at(6 + row * (row - 1) + 2 * column + n % 2);
        sums[i] = add_product(sums[i], element, spinor[j]);
        sums[j] = add_product(sums[j], conjugate(element), spinor[i]);
    }
#pragma unroll
    for (int i = 0; i < 12; ++i) spinor[i] = sums[i];
}

#else

INLINE void project(pair* ghost, const pair (&vector)[3], int, real) {
#pragma unroll
    for (int i = 0; i < 3; ++i) ghost[i] = vector[i];
}

INLINE void add_hop(pair (&sums)[3], const pair (&link)[3][3], const pair (&vector)[3], int, real) {
#pragma unroll
    for (int n = 0; n < 9; ++n)
        sums[n % 3] = add_product(sums[n % 3], link[n / 3][n % 3], vector[n / 3]);
}

INLINE void apply_clover(pair (&)[3], const Cell*, int) {}

#endif

// out = a x + b (the hops of source), where x may be null. With SUMS it posts against.out and
// out.out.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
sweep(Cell* __restrict__ out, const Cell* __restrict__ source, const Cell* __restrict__ x,
      const Cell* clover, const Cell* __restrict__ ghosts, const int* table, const LinkCell* near,
      real near_third, float near_unit, const LinkCell* far, real far_third, float far_unit, real a,
      real b, real sign, int start, int stop, int backwards
#if SUMS
      , const Cell* __restrict__ against, double2* block_sums
#endif
) {
    const int block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const int site = start + block * THREADS + threadIdx.x;
#if SUMS
    double2 products[2] = {};
#endif
    if (site < stop) {
        int entries[HOPS];
#pragma unroll
        for (int hop = 0; hop < HOPS; ++hop)
            entries[hop] = __ldcs(record<HOPS>(table, site) + hop * TILE);

        Links<NEAR_COLUMNS> near_links(near, site, near_unit);
        Links<FAR_COLUMNS> far_links(far, site, far_unit);
        pair sums[COMPONENTS] = {}, values[COMPONENTS];
#pragma unroll
        for (int hop = 0; hop < HOPS; ++hop) {
            const int entry = entries[hop], face = hop % FACES;
            pair link[3][3];
            if (hop < FACES) load_link<NEAR_COLUMNS>(link, near_links, face, entry, near_third);
            else load_link<FAR_COLUMNS>(link, far_links, face, entry, far_third);
            load_neighbour(values, entry, source, ghosts);
            add_hop(sums, link, values, face, sign);
        }

#pragma unroll
        for (int i = 0; i < COMPONENTS; ++i) sums[i] = pair{b * sums[i].x, b * sums[i].y};
        if (x) {
            load(values, x, site);
            if (MODE == CLOVER_ON_X) apply_clover(values, clover, site);
#pragma unroll
            for (int i = 0; i < COMPONENTS; ++i) sums[i] = add_scaled(sums[i], a, values[i]);
        }
        if (MODE == CLOVER_ON_ALL) apply_clover(sums, clover, site);
        store(out, site, sums);
#if SUMS
        load(values, against, site);
#pragma unroll
        for (int i = 0; i < COMPONENTS; ++i)
            add_dot(products[0], values[i], sums[i]), add_norm(products[1], sums[i]);
#endif
    }
#if SUMS
    post(products, block_sums, block);
#endif
}

// An entry of the packing is eight times a site's number plus a face. Warps take its tiles in the
// given order.
extern "C" __global__ void __launch_bounds__(THREADS)
pack(Cell* __restrict__ ghosts, const Cell* __restrict__ source, const int* packing,
     const int* order, real sign, int count, int backwards) {
    const int turn = blockIdx.x * THREADS + threadIdx.x;
    if (turn >= count) return;
    const int number = order[(backwards ? count - 1 - turn : turn) / TILE] * TILE + turn % TILE;
    const int entry = packing[number];
    pair values[COMPONENTS], ghost[GHOST_VALUES] = {};
    load(values, source, entry >> 3);
    project(ghost, values, entry & 7, sign);
    store(ghosts, number, ghost);
}
