// How values lie in memory. Every array is in tiles of TILE records, and a record is a few cells,
// so a warp's loads are contiguous and each is a base plus a constant.

// Four values in 16-bit fixed point, offset to be positive. The lowest bits of the eight parts are
// also the exponent that they share, so the range is that of single precision.
struct Packed {
    uint4 words;
};

// Four values in 16-bit fixed point, with one unit for the whole array.
struct Fixed {
    uint4 words;
};

template <class Cell> constexpr int VALUES = 4;
template <> constexpr int VALUES<float4> = 2;
template <> constexpr int VALUES<float2> = 1;
template <> constexpr int VALUES<double2> = 1;

template <int COUNT, class Cell> INLINE Cell* record(Cell* base, unsigned number) {
    return base + static_cast<unsigned long long>(number / TILE) * (COUNT * TILE) + number % TILE;
}

// Sixteen bits under those of 2^23 make the float 2^23 plus their value, without the slow
// conversion. The unit has so few bits that its product with ZERO is exact.
constexpr float ZERO = 8388608.0f + 32768.0f;

INLINE void widen(float2* values, uint4 cell, float unit) {
    const unsigned words[] = {cell.x, cell.y, cell.z, cell.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float x = __uint_as_float(__byte_perm(words[i], 0x4b00, 0x5410));
        const float y = __uint_as_float(__byte_perm(words[i], 0x4b00, 0x5432));
        values[i] = {fmaf(x, unit, -ZERO * unit), fmaf(y, unit, -ZERO * unit)};
    }
}

// What is read only once need not push the rest out of the cache.
template <bool ONCE, class T> INLINE T fetch(const T* at) { return ONCE ? __ldcs(at) : *at; }

template <bool ONCE, class Pair> INLINE void read(Pair* values, const Pair* cell, float = 0) {
    *values = fetch<ONCE>(cell);
}

template <bool ONCE> INLINE void read(float2* values, const float4* cell, float = 0) {
    const float4 parts = fetch<ONCE>(cell);
    values[0] = {parts.x, parts.y}, values[1] = {parts.z, parts.w};
}

template <bool ONCE> INLINE void read(float2* values, const Fixed* cell, float unit) {
    widen(values, fetch<ONCE>(&cell->words), unit);
}

template <bool ONCE> INLINE void read(float2* values, const Packed* cell, float = 0) {
    constexpr unsigned LOWEST = 0x10001, EXPONENT = 0x7f800000;
    const uint4 w = fetch<ONCE>(&cell->words);
    const unsigned nibbles =
        (w.x & LOWEST) + 2 * (w.y & LOWEST) + 4 * (w.z & LOWEST) + 8 * (w.w & LOWEST);
    widen(values, w, __uint_as_float(nibbles * (1u << 23 | 1u << 11) & EXPONENT));
}

template <class Pair> INLINE void write(Pair* cell, const Pair* values) { *cell = *values; }

INLINE void write(float4* cell, const float2* values) {
    *cell = {values[0].x, values[0].y, values[1].x, values[1].y};
}

// The nearest number of units that has this lowest bit, offset.
INLINE unsigned narrowed(float value, float half_per_unit, unsigned bit) {
    const float halves = fmaf(value, half_per_unit, bit ? -0.5f : 0.0f) + (8388608.0f + 16384.0f);
    return 2 * __float_as_uint(halves) + bit;
}

// Values below 2^-111 become zeros, and those that are not finite, or nearly not, become NaN.
INLINE void write(Packed* cell, const float2* values) {
    unsigned largest = 0, words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
        largest = max(largest, max(__float_as_uint(values[i].x) & 0x7fffffff,
                                   __float_as_uint(values[i].y) & 0x7fffffff));
    const unsigned top = (largest + 1024) >> 23;  // with room to round up
    const unsigned exponent = top > 245 ? 255 : top < 16 ? 0 : top - 14;
    const float half_per_unit = __uint_as_float((253 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const unsigned x = narrowed(values[i].x, half_per_unit, exponent >> i & 1);
        const unsigned y = narrowed(values[i].y, half_per_unit, exponent >> (4 + i) & 1);
        words[i] = __byte_perm(x, y, 0x5410);
    }
    cell->words = {words[0], words[1], words[2], words[3]};
}

template <int COUNT, class Cell> constexpr int CELLS = (COUNT + VALUES<Cell> - 1) / VALUES<Cell>;

template <int COUNT, class Pair, class Cell>
INLINE void load(Pair (&values)[COUNT], const Cell* base, unsigned number) {
#pragma unroll
    for (int i = 0; i < CELLS<COUNT, Cell>; ++i)
        read<false>(values + i * VALUES<Cell>, record<CELLS<COUNT, Cell>>(base, number) + i * TILE);
}

template <int COUNT, class Pair, class Cell>
INLINE void store(Cell* base, unsigned number, const Pair (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < CELLS<COUNT, Cell>; ++i)
        write(record<CELLS<COUNT, Cell>>(base, number) + i * TILE, values + i * VALUES<Cell>);
}

// Gives a record's values one by one. They must be asked for in order, in an unrolled loop.
template <int COUNT, class Pair, class Cell> struct Stream {
    const Cell* cells;
    float unit;
    Pair held[VALUES<Cell>];

    INLINE Stream(const Cell* base, unsigned number, float unit = 0)
        : cells(record<CELLS<COUNT, Cell>>(base, number)), unit(unit) {}

    INLINE Pair at(int n) {
        if (n % VALUES<Cell> == 0) read<true>(held, cells + n / VALUES<Cell> * TILE, unit);
        return held[n % VALUES<Cell>];
    }
};
