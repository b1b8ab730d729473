// The kernels beside cuBLAS. None is specialised for shapes: all read their loops from a
// table of 64-bit words that tables.py writes, so a dtype is compiled once for all contractions.
// The table starts with the address of each buffer. VALUE and SUM are defined by the caller.

typedef long long i64;

const int THREADS = 256;
const int TERM_BATCH = 1024;
const int PER_THREAD = 4;  // elements of a permutation's tile

template <typename Real>
struct alignas(2 * sizeof(Real)) Complex {
    Real re, im;
};

template <typename Real>
__device__ inline Complex<Real> operator+(Complex<Real> x, Complex<Real> y) {
    return {x.re + y.re, x.im + y.im};
}

template <typename Real>
__device__ inline Complex<Real> operator*(Complex<Real> x, Complex<Real> y) {
    return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
}

struct Truth {
    unsigned char value;
};

__device__ inline Truth operator+(Truth x, Truth y) { return {(unsigned char)(x.value || y.value)}; }
__device__ inline Truth operator*(Truth x, Truth y) { return {(unsigned char)(x.value && y.value)}; }

typedef VALUE Value;
typedef SUM Sum;  // narrow integers are summed as unsigned ints, which wrap exactly as they would

struct Address {
    i64 buffer, offset;

    __device__ Value* in(const i64* table) const { return (Value*)table[buffer] + offset; }
};

struct Loop {
    i64 extent, a, b, c;
};

struct Offsets {
    i64 a, b, c;
};

// Loops are innermost first. Division is the cost here, and takes four times as long on 64 bits.
__device__ inline Offsets locate(i64 index, const Loop* loops, int count) {
    Offsets at = {0, 0, 0};
    for (int i = 0; i < count; ++i) {
        const Loop loop = loops[i];
        i64 rest = 0;
        if (i + 1 < count) {
            const bool narrow = ((index | loop.extent) >> 32) == 0;
            rest = narrow ? (i64)((unsigned)index / (unsigned)loop.extent) : index / loop.extent;
        }
        const i64 position = index - rest * loop.extent;
        at.a += position * loop.a;
        at.b += position * loop.b;
        at.c += position * loop.c;
        index = rest;
    }
    return at;
}

struct Step {
    Address a, b, c;
    i64 has_b, outputs, terms;
    i64 splits, terms_per_split;
    i64 lane_bits;     // 2^lane_bits threads share the sum of one output
    i64 lanes_inside;  // whether those threads are neighbours
    i64 rounds;        // groups of outputs that a block takes in turn; 1 unless lane_bits is 0
    i64 first_block, kept, summed;
    // followed by the kept loops, then the summed ones
};

__device__ inline void direct_round(const i64* __restrict__ table, const Step& step, int round,
                                    int accumulate) {
    __shared__ i64 term_a[TERM_BATCH], term_b[TERM_BATCH];
    __shared__ Sum partial[THREADS];

    const Loop* kept = (const Loop*)(&step + 1);
    const Loop* summed = kept + step.kept;
    const int thread = threadIdx.x, lane_bits = step.lane_bits;
    const int lanes = 1 << lane_bits, slots = THREADS >> lane_bits;
    const int lane = step.lanes_inside ? thread & (lanes - 1) : thread / slots;
    const int slot = step.lanes_inside ? thread >> lane_bits : thread & (slots - 1);

    const unsigned block = blockIdx.x - (unsigned)step.first_block;
    const unsigned split = block % (unsigned)step.splits;
    const int rounds = step.rounds;
    const i64 output = ((i64)(block / (unsigned)step.splits) * rounds + round) * slots + slot;
    const bool active = output < step.outputs, has_b = step.has_b;
    const Offsets at = locate(active ? output : 0, kept, step.kept);
    const Value* a = step.a.in(table) + at.a;
    const Value* b = step.b.in(table) + at.b;
    const i64 begin = split * step.terms_per_split;
    const i64 end = min(begin + step.terms_per_split, step.terms);

    Sum sum = {};
    if (step.summed <= 1) {
        const i64 stride_a = step.summed ? summed->a : 0, stride_b = step.summed ? summed->b : 0;
        if (active && has_b) {
#pragma unroll 4
            for (i64 k = begin + lane; k < end; k += lanes)
                sum = sum + (Sum)a[k * stride_a] * (Sum)b[k * stride_b];
        } else if (active) {
#pragma unroll 4
            for (i64 k = begin + lane; k < end; k += lanes) sum = sum + (Sum)a[k * stride_a];
        }
    } else {
        // The block locates a batch of terms once, for all its outputs.
        for (i64 first = begin; first < end; first += TERM_BATCH) {
            const int count = min((i64)TERM_BATCH, end - first);
            __syncthreads();
            for (int k = thread; k < count; k += THREADS) {
                const Offsets term = locate(first + k, summed, step.summed);
                term_a[k] = term.a;
                term_b[k] = term.b;
            }
            __syncthreads();
            if (active && has_b) {
#pragma unroll 4
                for (int k = lane; k < count; k += lanes)
                    sum = sum + (Sum)a[term_a[k]] * (Sum)b[term_b[k]];
            } else if (active) {
#pragma unroll 4
                for (int k = lane; k < count; k += lanes) sum = sum + (Sum)a[term_a[k]];
            }
        }
    }

    const int pitch = step.lanes_inside ? 1 : slots;
    for (int half = lanes / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half) partial[thread] = sum;
        __syncthreads();
        if (lane < half) sum = sum + partial[thread + half * pitch];
    }
    if (active && lane == 0) {
        Value* c = step.c.in(table) + at.c + split * step.outputs;
        *c = (Value)(accumulate ? (Sum)*c + sum : sum);
    }
}

// table[index] is the place of the step; if the launch is shared, there is one for each block.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
direct(const i64* __restrict__ table, i64 index, int shared, int accumulate) {
    const Step& step = *(const Step*)(table + table[index + (shared ? blockIdx.x : 0)]);
    for (int round = 0; round < step.rounds; ++round) direct_round(table, step, round, accumulate);
}

const int THIN_SIDE = 64, THIN_ELEMENTS = 1024;
const int MOST_COLUMNS = 8;  // that a thread sums at once
const int TERMS_IN_FLIGHT = 4;

struct Thin {
    Address a, b, c;
    i64 rows, loops, terms, columns;
    // followed by the loops over rows, then each term's offset in a, each term's in b, each
    // column's in b and each column's in c
};

template <typename T>
__device__ inline T multiply_add(T x, T y, T sum) {
    return sum + x * y;
}

// In this order it compiles to four fused operations rather than six plain ones.
template <typename Real>
__device__ inline Complex<Real> multiply_add(Complex<Real> x, Complex<Real> y, Complex<Real> sum) {
    return {sum.re + x.re * y.re - x.im * y.im, sum.im + x.re * y.im + x.im * y.re};
}

// `factor` holds the small matrix in panels of WIDTH columns, each term by term.
template <int WIDTH>
__device__ inline void thin_rows(const i64* __restrict__ table, const Thin& job, Sum* factor,
                                 i64* term_a, i64* column_c, int accumulate) {
    const Loop* loops = (const Loop*)(&job + 1);
    const int count = job.loops, terms = job.terms, columns = job.columns, thread = threadIdx.x;
    const i64* lists = (const i64*)(loops + count);
    const Value* b = job.b.in(table);
    const int panels = (columns + WIDTH - 1) / WIDTH;
    for (int i = thread; i < panels * terms * WIDTH; i += THREADS) {
        const int term = i / WIDTH % terms, column = i / (WIDTH * terms) * WIDTH + i % WIDTH;
        Sum value = {};
        if (column < columns) value = (Sum)b[lists[terms + term] + lists[2 * terms + column]];
        factor[i] = value;
    }
    if (thread < terms) term_a[thread] = lists[thread];
    if (thread < columns) column_c[thread] = lists[2 * terms + columns + thread];
    __syncthreads();

    const Value* __restrict__ source = job.a.in(table);
    Value* __restrict__ destination = job.c.in(table);
    const i64 rows = job.rows, stride = (i64)gridDim.x * THREADS;
    for (i64 row = (i64)blockIdx.x * THREADS + thread; row < rows; row += stride) {
        const Offsets at = locate(row, loops, count);
        for (int first = 0; first < columns; first += WIDTH) {
            const Sum* panel = factor + first * terms;
            Sum sums[WIDTH] = {};
            for (int term = 0; term < terms; term += TERMS_IN_FLIGHT) {
                Value values[TERMS_IN_FLIGHT];
#pragma unroll
                for (int k = 0; k < TERMS_IN_FLIGHT; ++k)
                    values[k] = source[at.a + term_a[min(term + k, terms - 1)]];
#pragma unroll
                for (int k = 0; k < TERMS_IN_FLIGHT; ++k) {
                    if (term + k >= terms) continue;
#pragma unroll
                    for (int j = 0; j < WIDTH; ++j)
                        sums[j] = multiply_add((Sum)values[k], panel[(term + k) * WIDTH + j], sums[j]);
                }
            }
#pragma unroll
            for (int j = 0; j < WIDTH; ++j) {
                if (first + j >= columns) continue;
                Value* c = destination + at.c + column_c[first + j];
                *c = (Value)(accumulate ? (Sum)*c + sums[j] : sums[j]);
            }
        }
    }
}

// Many rows times a small matrix, on any strides. A thread takes a row, which it reads once.
extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Sum) > 8 ? 2 : 4)
thin(const i64* __restrict__ table, i64 index, int accumulate) {
    __shared__ Sum factor[THIN_ELEMENTS + THIN_SIDE * MOST_COLUMNS];
    __shared__ i64 term_a[THIN_SIDE], column_c[THIN_SIDE];

    const Thin& job = *(const Thin*)(table + index);
    if (job.columns <= 2)
        thin_rows<2>(table, job, factor, term_a, column_c, accumulate);
    else if (job.columns <= 4)
        thin_rows<4>(table, job, factor, term_a, column_c, accumulate);
    else
        thin_rows<MOST_COLUMNS>(table, job, factor, term_a, column_c, accumulate);
}

const int DEEP_SIDE = 64, DEEP_DEPTH = 256, DEEP_ELEMENTS = sizeof(Sum) > 8 ? 2048 : 4096;

struct Deep {
    Address a, b, c;
    i64 terms, terms_per_split, loops, rows, columns;
    i64 row_bits, column_bits, depth_bits;  // a sheet's sides, which are powers of two
    i64 a_terms_fast, b_terms_fast;         // whether neighbours in memory are different terms
    // followed by the loops over terms, then the offsets of each row in a, of each column in b,
    // of each row in c and of each column in c
};

// A long sum into a small matrix, on any strides. A block reads its share of the terms once, in
// sheets. Groups of its threads take a sheet's terms in turn, each thread with 4 by 4 sums.
extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Sum) > 8 ? 2 : 3)
deep(const i64* __restrict__ table, i64 index) {
    __shared__ Sum sheet[DEEP_ELEMENTS + DEEP_DEPTH];
    __shared__ i64 term_at[2][DEEP_DEPTH], line_at[2 * DEEP_SIDE];

    const Deep& job = *(const Deep*)(table + index);
    const Loop* loops = (const Loop*)(&job + 1);
    const i64* lists = (const i64*)(loops + job.loops);
    const int thread = threadIdx.x, rows = job.rows, columns = job.columns;
    const int row_bits = job.row_bits, column_bits = job.column_bits, depth_bits = job.depth_bits;
    const int high = 1 << row_bits, wide = 1 << column_bits, depth = 1 << depth_bits;
    const int pitch = high + wide + 1;
    const bool a_terms_fast = job.a_terms_fast, b_terms_fast = job.b_terms_fast;
    // Lines past the last repeat it, and their sums are dropped.
    if (thread < high) line_at[thread] = lists[min(thread, rows - 1)];
    if (thread < wide) line_at[high + thread] = lists[rows + min(thread, columns - 1)];

    const int group_bits = row_bits + column_bits - 4, groups = THREADS >> group_bits;
    const int member = thread & ((1 << group_bits) - 1), group = thread >> group_bits;
    const int row = member >> (column_bits - 2), column = member & (wide / 4 - 1);
    const Value* __restrict__ a = job.a.in(table);
    const Value* __restrict__ b = job.b.in(table);
    const i64 begin = blockIdx.x * job.terms_per_split;
    const i64 end = min(begin + job.terms_per_split, job.terms);
    const int in_a = depth << row_bits, in_both = in_a + (depth << column_bits);
    Sum sums[4][4] = {};
    for (i64 first = begin; first < end; first += depth) {
        const int count = min((i64)depth, end - first);
        if (thread < depth) {
            const Offsets at = locate(first + min(thread, count - 1), loops, job.loops);
            term_at[0][thread] = at.a;
            term_at[1][thread] = at.b;
        }
        __syncthreads();
        for (int start = thread; start < in_both; start += 8 * THREADS) {
            Value values[8];
            int places[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int element = min(start + i * THREADS, in_both - 1);
                const bool is_b = element >= in_a, terms_fast = is_b ? b_terms_fast : a_terms_fast;
                const int own = is_b ? element - in_a : element, bits = is_b ? column_bits : row_bits;
                const int term = terms_fast ? own & (depth - 1) : own >> bits;
                const int line = (terms_fast ? own >> depth_bits : own & ((1 << bits) - 1)) + is_b * high;
                values[i] = (is_b ? b : a)[term_at[is_b][term] + line_at[line]];
                places[i] = term * pitch + line;
            }
#pragma unroll
            for (int i = 0; i < 8; ++i)
                if (start + i * THREADS < in_both) sheet[places[i]] = (Sum)values[i];
        }
        __syncthreads();
        for (int term = group; term < count; term += groups) {
            const Sum* lines = sheet + term * pitch;
            Sum right[4];
#pragma unroll
            for (int j = 0; j < 4; ++j) right[j] = lines[high + column + j * (wide / 4)];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const Sum left = lines[row + i * (high / 4)];
#pragma unroll
                for (int j = 0; j < 4; ++j) sums[i][j] = multiply_add(left, right[j], sums[i][j]);
            }
        }
    }

    Value* c = job.c.in(table) + (i64)blockIdx.x * rows * columns;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        __syncthreads();
#pragma unroll
        for (int j = 0; j < 4; ++j) sheet[j * THREADS + thread] = sums[i][j];
        __syncthreads();
        for (int j = group; j < 4; j += groups) {
            Sum total = {};
            for (int each = member; each < THREADS; each += 1 << group_bits)
                total = total + sheet[j * THREADS + each];
            const int y = row + i * (high / 4), x = column + j * (wide / 4);
            if (y < rows && x < columns)
                c[lists[rows + columns + y] + lists[2 * rows + columns + x]] = (Value)total;
        }
    }
}

struct TileLoop {
    i64 divisor, count, extent, last_start, a, c;
};

struct Permutation {
    Address a, c;
    i64 tiles, size, loops;
    // followed by the loops over tiles, then three lists with a word for each element of a tile:
    // where it is read, in reading order; where it is written and its place in the reading
    // order, both in writing order
};

__device__ inline int unconflicted(int place) { return place + (place >> 5); }

// Each block keeps a tile's offsets in registers and moves many tiles through shared memory.
extern "C" __global__ void __launch_bounds__(THREADS)
permute(const i64* __restrict__ table, i64 index) {
    __shared__ Value tile[THREADS * PER_THREAD + THREADS * PER_THREAD / 32];

    const Permutation& job = *(const Permutation*)(table + index);
    const TileLoop* loops = (const TileLoop*)(&job + 1);
    const i64* lists = (const i64*)(loops + job.loops);
    const int size = job.size, thread = threadIdx.x, lane = thread & 31;
    const Value* __restrict__ source = job.a.in(table);
    Value* __restrict__ destination = job.c.in(table);

    i64 reads[PER_THREAD], writes[PER_THREAD];
    int places[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        const int element = min(thread + i * THREADS, size - 1);
        reads[i] = lists[element];
        writes[i] = lists[size + element];
        places[i] = unconflicted(lists[2 * size + element]);
    }
    // Each lane of a warp works out one loop's share of a tile's origin.
    TileLoop mine = {1, 1, 0, 0, 0, 0};
    if (lane < job.loops) mine = loops[lane];

    for (i64 number = blockIdx.x; number < job.tiles; number += gridDim.x) {
        const unsigned position = (unsigned)number / (unsigned)mine.divisor % (unsigned)mine.count;
        const i64 start = min((i64)position * mine.extent, mine.last_start);
        i64 from = start * mine.a, to = start * mine.c;
#pragma unroll
        for (int mask = 16; mask > 0; mask /= 2) {
            from += __shfl_xor_sync(0xffffffffu, from, mask);
            to += __shfl_xor_sync(0xffffffffu, to, mask);
        }
        Value values[PER_THREAD];
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) values[i] = source[from + reads[i]];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) tile[unconflicted(thread + i * THREADS)] = values[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i)
            if (thread + i * THREADS < size) destination[to + writes[i]] = tile[places[i]];
    }
}
