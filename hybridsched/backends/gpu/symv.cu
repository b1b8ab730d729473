// A panel of a dense matrix times a vector. A block reads one tile, once, and leaves the sums of
// its rows and of its columns; `gather` adds those in a fixed order, so there are no atomics.
// Loads are of single elements, and so need no alignment.

enum Form { LOWER, UPPER, PLAIN, TRANSPOSED };

constexpr Form form = Form(FORM);
constexpr bool BY_ROWS = form != TRANSPOSED, BY_COLUMNS = form != PLAIN;
constexpr bool IS_HERMITIAN = BY_ROWS && BY_COLUMNS;
constexpr int STRIP = 32 * WIDTH, TILE_COLUMNS = WARPS * STRIP;

INLINE Entry oriented(Entry a) { return CONJUGATES ? conjugate(a) : a; }

// Whether anything is stored from the given first to the last row and column.
INLINE bool meets(Index top, Index bottom, Index left, Index right) {
    return form == LOWER ? left <= bottom : form == UPPER ? top <= right : true;
}

// DEPTH rows of a warp's strip. `below` is the row less the column of the lane's first element.
template <bool IS_EDGE>
INLINE void patch(const Entry* __restrict__ a, Index row_stride, Index column_stride, int rows,
                  int columns, Index below, const Value* __restrict__ x_rows,
                  const Value (&x_columns)[WIDTH], Value (&row_sums)[DEPTH],
                  Value (&column_sums)[WIDTH]) {
    auto is_stored = [&](int i, int j) {
        return !IS_EDGE || (i < rows && j < columns && meets(below + i, below + i, j, j));
    };
    Entry entries[DEPTH][WIDTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            const Entry* at = a + i * row_stride + 32 * k * column_stride;
            entries[i][k] = is_stored(i, 32 * k) ? streamed(at) : Entry{};
        }
    }
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
        const Value x = BY_COLUMNS && (!IS_EDGE || i < rows) ? x_rows[i] : Value{};
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            if (!is_stored(i, 32 * k)) continue;
            const Entry entry = oriented(entries[i][k]);
            if (IS_EDGE && IS_HERMITIAN && below + i == 32 * k) {
                add_product(row_sums[i], real_part(entry), x_columns[k]);
                continue;
            }
            if (BY_ROWS) add_product(row_sums[i], entry, x_columns[k]);
            if (BY_COLUMNS) add_product(column_sums[k], IS_HERMITIAN ? conjugate(entry) : entry, x);
        }
    }
}

// Lanes trade halves of their rows until each has one: that of its number over 32 / DEPTH.
template <int COUNT> INLINE Value across_warp(Value (&sums)[DEPTH], int lane) {
    if constexpr (COUNT == 1) {
        return group_sum<32 / DEPTH>(sums[0]);
    } else {
        constexpr int HALF = COUNT / 2, BIT = 32 * HALF / DEPTH;
#pragma unroll
        for (int i = 0; i < HALF; ++i) {
            const Value low = sums[i], high = sums[i + HALF];
            sums[i] = (lane & BIT ? high : low) + from_partner(lane & BIT ? low : high, BIT);
        }
        return across_warp<HALF>(sums, lane);
    }
}

// The panel starts at (top, left) of its matrix, by whose rows and columns x is indexed.
// For each entry of the batch, `partial` has a vector for each column of tiles, then for each row.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) tiles(
    const Entry* __restrict__ a, const Value* __restrict__ x, Value* __restrict__ partial,
    Index a_step, Index x_step, Index row_stride, Index given_column_stride, Index top, Index left,
    int rows, int columns, int tile_rows, int down, int across) {
    __shared__ Value strips[WARPS][BY_ROWS ? MOST_TILE_ROWS : 1];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int tile_x = blockIdx.x % across, tile_y = blockIdx.x / across % down;
    const Index entry = blockIdx.x / across / down;
    const Index column_stride = HAS_DENSE_ROWS ? 1 : given_column_stride;
    const int first = tile_y * tile_rows, height = min(tile_rows, rows - first);
    const Index tile_top = top + first, tile_left = left + tile_x * TILE_COLUMNS;
    if (!meets(tile_top, tile_top + tile_rows - 1, tile_left, tile_left + TILE_COLUMNS - 1)) return;

    const int start = tile_x * TILE_COLUMNS + warp * STRIP, column = start + lane;
    a += entry * a_step + first * row_stride + column * column_stride;
    x += entry * x_step;
    const Index row_part = BY_ROWS ? Index(across) * rows : 0;
    partial += entry * (row_part + (BY_COLUMNS ? Index(down) * columns : 0));
    Value x_columns[WIDTH], column_sums[WIDTH] = {};
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
        x_columns[k] = BY_ROWS && column + 32 * k < columns ? x[left + column + 32 * k] : Value{};
    }
    for (int i = 0; i < height; i += DEPTH, a += DEPTH * row_stride) {
        Value row_sums[DEPTH] = {};
        const Index below = tile_top + i - (left + start);
        const bool is_off_diagonal = form == LOWER ? below >= STRIP
                                   : form == UPPER ? below <= -DEPTH : true;
        if (is_off_diagonal && i + DEPTH <= height && start + STRIP <= columns) {
            patch<false>(a, row_stride, column_stride, 0, 0, 0, x + tile_top + i, x_columns,
                         row_sums, column_sums);
        } else if (start < columns && meets(below, below + DEPTH - 1, 0, STRIP - 1)) {
            patch<true>(a, row_stride, column_stride, height - i, columns - column, below - lane,
                        x + tile_top + i, x_columns, row_sums, column_sums);
        }
        if (BY_ROWS) {
            const Value sum = across_warp<DEPTH>(row_sums, lane);
            if (lane % (32 / DEPTH) == 0) strips[warp][i + lane / (32 / DEPTH)] = sum;
        }
    }
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
        if (BY_COLUMNS && column + 32 * k < columns) {
            partial[row_part + Index(tile_y) * columns + column + 32 * k] = column_sums[k];
        }
    }
    if (!BY_ROWS) return;
    __syncthreads();
    for (int i = threadIdx.x; i < height; i += 32 * WARPS) {
        Value sum = strips[0][i];
#pragma unroll
        for (int other = 1; other < WARPS; ++other) sum = sum + strips[other][i];
        partial[Index(tile_x) * rows + first + i] = sum;
    }
}

// A block makes 32 elements of y, and its warps share the tiles that have a term for them.
extern "C" __global__ void __launch_bounds__(32 * GATHERERS) gather(
    const Value* __restrict__ partial, Value* __restrict__ y, Index y_step, Index length, Index top,
    Index left, int rows, int columns, int tile_rows, int down, int across, int adds) {
    __shared__ Value shares[GATHERERS][32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const unsigned blocks = (length + 31) / 32;
    const Index entry = blockIdx.x / blocks, at = Index(blockIdx.x % blocks) * 32 + lane;
    const Index row_part = BY_ROWS ? Index(across) * rows : 0;
    partial += entry * (row_part + (BY_COLUMNS ? Index(down) * columns : 0));
    Value sum = {};
    if (BY_ROWS && top <= at && at < top + rows) {
#pragma unroll 4
        for (int tile = warp; tile < across; tile += GATHERERS) {
            const Index start = left + Index(tile) * TILE_COLUMNS;
            const bool has_term = meets(at, at, start, start + TILE_COLUMNS - 1);
            sum = sum + (has_term ? partial[Index(tile) * rows + (at - top)] : Value{});
        }
    }
    if (BY_COLUMNS && left <= at && at < left + columns) {
        partial += row_part + (at - left);
#pragma unroll 8
        for (int tile = warp; tile < down; tile += GATHERERS) {
            const Index start = top + Index(tile) * tile_rows;
            const bool has_term = meets(start, start + tile_rows - 1, at, at);
            sum = sum + (has_term ? partial[Index(tile) * columns] : Value{});
        }
    }
    shares[warp][lane] = sum;
    __syncthreads();
    if (warp || at >= length) return;
#pragma unroll
    for (int other = 1; other < GATHERERS; ++other) sum = sum + shares[other][lane];
    y += entry * y_step + at;
    *y = adds ? *y + sum : sum;
}

// For whole Hermitian matrices that are too small for tiles: a thread makes one element of y.
extern "C" __global__ void small(const Entry* __restrict__ a, const Value* __restrict__ x,
                                 Value* __restrict__ y, Index a_step, Index x_step, Index y_step,
                                 Index row_stride, Index column_stride, Index count, int n) {
    const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x, entry = thread / n;
    if (entry >= count) return;
    const int i = thread - entry * n;
    a += entry * a_step;
    x += entry * x_step;
    Value sum = {};
#pragma unroll 4
    for (int j = 0; j < n; ++j) {
        const bool is_stored = meets(i, i, j, j);
        const int row = is_stored ? i : j, column = is_stored ? j : i;
        const Entry found = oriented(a[row * row_stride + column * column_stride]);
        add_product(sum, i == j ? real_part(found) : is_stored ? found : conjugate(found), x[j]);
    }
    y[entry * y_step + i] = sum;
}
