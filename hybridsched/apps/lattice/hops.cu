// The hops onto one parity, a site for each thread. Every array is in tiles of TILE sites, so a
// warp's loads are contiguous and each is a base plus a constant.
//
// gpu_source.py defines: real and pair, WILSON, CORNERS, NEAR_COLUMNS, FAR_COLUMNS, HAS_GHOSTS,
// MODE with its values, TILE, THREADS and BLOCKS.

constexpr int COMPONENTS = WILSON ? 12 : 3, GHOST_COMPONENTS = WILSON ? 6 : 3;
constexpr int FACES = 8, HOPS = WILSON ? FACES : 2 * FACES;

template <int COUNT, class Element> INLINE Element* record(Element* base, unsigned number) {
    return base + static_cast<unsigned long long>(number / TILE) * (COUNT * TILE) + number % TILE;
}

// An entry of the table is twice the neighbour's number or a ghost's complement, plus 1 where the
// link is minus an SU(3) matrix.
INLINE bool is_ghost(int entry) { return HAS_GHOSTS && entry < 0; }

INLINE const pair* neighbour(int entry, const pair* source, const pair* ghosts) {
    return is_ghost(entry) ? record<GHOST_COMPONENTS>(ghosts, ~entry >> 1)
                           : record<COMPONENTS>(source, entry >> 1);
}

// By column and row. Links are read once, so they need not push spinors out of the cache.
template <int COLUMNS>
INLINE void load_link(pair (&link)[3][3], const pair* links, int face, int entry, real third) {
#pragma unroll
    for (int i = 0; i < 3 * COLUMNS; ++i)
        link[i / 3][i % 3] = __ldcs(links + (3 * COLUMNS * face + i) * TILE);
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
INLINE int corner_column(int face, int spin) { return corner(face, spin) >> 2; }
INLINE int corner_power(int face, int spin) { return corner(face, spin) & 3; }

// A ghost is h already.
INLINE void project(pair (&half)[6], const pair* spinor, int face, real sign, bool is_half) {
    const real s = face % 2 ? sign : -sign;
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        const int partner = 6 + i / 2 * 2 + corner_column(face, i % 2);
        const pair lower = is_half ? pair{} : __ldg(spinor + partner * TILE);
        half[i] = add_scaled(__ldg(spinor + i * TILE), s, turned(lower, corner_power(face, i % 2)));
    }
}

INLINE void add_hop(pair (&sums)[12], const pair (&link)[3][3], const pair* spinor, int face,
                    real sign, bool is_half) {
    const real s = face % 2 ? sign : -sign;
    pair half[6];
    project(half, spinor, face, sign, is_half);
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        pair moved{};
#pragma unroll
        for (int column = 0; column < 3; ++column)
            moved = add_product(moved, link[column][i / 2], half[2 * column + i % 2]);
        const int partner = 6 + i / 2 * 2 + corner_column(face, i % 2);
        sums[i] = add_scaled(sums[i], real(1), moved);
        sums[partner] = add_scaled(sums[partner], s, turned(moved, 4 - corner_power(face, i % 2)));
    }
}

// The packing is that of clover.py.
INLINE void apply_clover(pair (&spinor)[12], const pair* blocks) {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
        pair* const old = spinor + 6 * block;
        pair sums[6];
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            const pair diagonal = __ldcs(blocks + (2 * i + block) * TILE);
            sums[2 * i] = pair{diagonal.x * old[2 * i].x, diagonal.x * old[2 * i].y};
            sums[2 * i + 1] = pair{diagonal.y * old[2 * i + 1].x, diagonal.y * old[2 * i + 1].y};
        }
#pragma unroll
        for (int n = 0; n < 36; ++n) {
            const int i = n / 6, j = n % 6;
            if (j >= i) continue;
            const pair element = __ldcs(blocks + (2 * (3 + i * (i - 1) / 2 + j) + block) * TILE);
            sums[i] = add_product(sums[i], element, old[j]);
            sums[j] = add_product(sums[j], conjugate(element), old[i]);
        }
#pragma unroll
        for (int i = 0; i < 6; ++i) old[i] = sums[i];
    }
}

INLINE void make_ghost(pair (&ghost)[6], const pair* spinor, int own_face, real sign) {
#pragma unroll
    for (int face = 0; face < FACES; ++face)
        if (face == own_face) project(ghost, spinor, face, sign, false);
}

#else

INLINE void add_hop(pair (&sums)[3], const pair (&link)[3][3], const pair* vector, int, real,
                    bool) {
#pragma unroll
    for (int column = 0; column < 3; ++column) {
        const pair value = __ldg(vector + column * TILE);
#pragma unroll
        for (int row = 0; row < 3; ++row)
            sums[row] = add_product(sums[row], link[column][row], value);
    }
}

INLINE void apply_clover(pair (&)[3], const pair*) {}

INLINE void make_ghost(pair (&ghost)[3], const pair* vector, int, real) {
#pragma unroll
    for (int i = 0; i < 3; ++i) ghost[i] = __ldg(vector + i * TILE);
}

#endif

// out = a x + b (the hops of source), where x may be null.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
sweep(pair* __restrict__ out, const pair* source, const pair* x, const pair* clover,
      const pair* ghosts, const int* table, const pair* near, const pair* far, real near_third,
      real far_third, real a, real b, real sign, int start, int stop) {
    const int site = start + blockIdx.x * THREADS + threadIdx.x;
    if (site >= stop) return;
    int entries[HOPS];
#pragma unroll
    for (int hop = 0; hop < HOPS; ++hop)
        entries[hop] = __ldcs(record<HOPS>(table, site) + hop * TILE);

    pair sums[COMPONENTS] = {};
#pragma unroll
    for (int hop = 0; hop < HOPS; ++hop) {
        const int entry = entries[hop], face = hop % FACES;
        pair link[3][3];
        if (hop < FACES) {
            const pair* links = record<FACES * 3 * NEAR_COLUMNS>(near, site);
            load_link<NEAR_COLUMNS>(link, links, face, entry, near_third);
        } else {
            const pair* links = record<FACES * 3 * FAR_COLUMNS>(far, site);
            load_link<FAR_COLUMNS>(link, links, face, entry, far_third);
        }
        add_hop(sums, link, neighbour(entry, source, ghosts), face, sign, is_ghost(entry));
    }

#pragma unroll
    for (int i = 0; i < COMPONENTS; ++i) sums[i] = pair{b * sums[i].x, b * sums[i].y};
    if (x) {
        pair own[COMPONENTS];
#pragma unroll
        for (int i = 0; i < COMPONENTS; ++i) own[i] = __ldg(record<COMPONENTS>(x, site) + i * TILE);
        if (MODE == CLOVER_ON_X) apply_clover(own, record<36>(clover, site));
#pragma unroll
        for (int i = 0; i < COMPONENTS; ++i) sums[i] = add_scaled(sums[i], a, own[i]);
    }
    if (MODE == CLOVER_ON_ALL) apply_clover(sums, record<36>(clover, site));
#pragma unroll
    for (int i = 0; i < COMPONENTS; ++i) record<COMPONENTS>(out, site)[i * TILE] = sums[i];
}

// An entry of the packing is eight times a site's number plus a face.
extern "C" __global__ void __launch_bounds__(THREADS)
pack(pair* __restrict__ ghosts, const pair* source, const int* packing, real sign, int count) {
    const int number = blockIdx.x * THREADS + threadIdx.x;
    if (number >= count) return;
    const int entry = packing[number];
    pair ghost[GHOST_COMPONENTS];
    make_ghost(ghost, record<COMPONENTS>(source, entry >> 3), entry & 7, sign);
#pragma unroll
    for (int i = 0; i < GHOST_COMPONENTS; ++i)
        record<GHOST_COMPONENTS>(ghosts, number)[i * TILE] = ghost[i];
}
