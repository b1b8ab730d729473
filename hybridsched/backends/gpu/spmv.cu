// A block-sparse matrix times vectors, by the table that model/sparse.py describes.
// Each thread block takes CHUNK blocks, whatever rows they lie in. It leaves the product of each
// line of a block in shared memory, and then adds those up by rows. What belongs to a row that
// began in an earlier chunk is a carry, which `carry` adds in a fixed order.

constexpr int PACKS = COLUMNS / PACK, STEPS = (PACKS + LANES - 1) / LANES, GROUPS = THREADS / LANES;

template <class T> struct alignas(sizeof(T) * PACK < 16 ? sizeof(T) * PACK : 16) Pack {
    T items[PACK];
};

// LANES neighbours share a line, and each has DEPTH lines in flight.
INLINE void multiply_lines(const Entry* __restrict__ data, const int* __restrict__ columns,
                           const Value* __restrict__ x, int lines, Value* products) {
    const int lane = threadIdx.x % LANES, group = threadIdx.x / LANES;
    for (int first = 0; first < lines; first += GROUPS * DEPTH) {
        Pack<Entry> entries[DEPTH][STEPS];
        int places[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const unsigned line = min(first + i * GROUPS + group, lines - 1);
            places[i] = columns[line / ROWS];
            const Pack<Entry>* packs = reinterpret_cast<const Pack<Entry>*>(data) + line * PACKS;
#pragma unroll
            for (int k = 0; k < STEPS; ++k) {
                entries[i][k] = streamed(packs + min(lane + k * LANES, PACKS - 1));
            }
        }
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const Pack<Value>* packs = reinterpret_cast<const Pack<Value>*>(x);
            packs += Index(places[i]) * PACKS;
            Value sum = {};
#pragma unroll
            for (int k = 0; k < STEPS; ++k) {
                const Pack<Value> factors = packs[min(lane + k * LANES, PACKS - 1)];
                if (lane + k * LANES >= PACKS) continue;
#pragma unroll
                for (int j = 0; j < PACK; ++j) {
                    add_product(sum, entries[i][k].items[j], factors.items[j]);
                }
            }
            sum = group_sum<LANES>(sum);
            const int line = first + i * GROUPS + group;
            if (lane == 0 && line < lines) products[line] = sum;
        }
    }
}

#if __CUDA_ARCH__ < 800  // Turing's multiprocessors hold fewer threads
#undef BLOCKS
#define BLOCKS 1
#endif

// `data` and `columns` begin with `first_chunk`. `rows` is null where no row is empty.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) chunks(
    const Entry* __restrict__ data, const int* __restrict__ columns, const int* __restrict__ starts,
    const int* __restrict__ rows, const int* __restrict__ heads, const Value* __restrict__ x,
    Value* __restrict__ y, Value* __restrict__ carries, Index x_step, Index y_step,
    int first_chunk, int all_blocks, unsigned vectors, int adds) {
    __shared__ Value products[CHUNK * ROWS];
    const int vector = blockIdx.x % vectors, nth = blockIdx.x / vectors, chunk = first_chunk + nth;
    const int first = chunk * CHUNK, blocks = min(CHUNK, all_blocks - first);
    const int head = heads[chunk], outputs = (heads[chunk + 1] - head + 1) * ROWS;
    data += Index(nth) * (CHUNK * ROWS * COLUMNS);
    columns += nth * CHUNK;
    x += vector * x_step;
    multiply_lines(data, columns, x, blocks * ROWS, products);
    __syncthreads();
    for (unsigned output = threadIdx.x; output < outputs; output += THREADS) {
        const int row = head + output / ROWS, line = output % ROWS;
        const int start = starts[row] - first, stop = min(starts[row + 1] - first, blocks);
        if (start >= blocks) break;
        Value sum = {};
#pragma unroll 4
        for (int block = max(start, 0); block < stop; ++block) {
            sum = sum + products[block * ROWS + line];
        }
        if (start < 0) {
            carries[(Index(chunk) * vectors + vector) * ROWS + line] = sum;
        } else {
            Value* to = y + vector * y_step + Index(rows ? rows[row] : row) * ROWS + line;
            *to = adds ? *to + sum : sum;
        }
    }
}

// A thread for each carry. That of a row's second chunk adds all of the row's, with its warp's
// help if they are many.
extern "C" __global__ void carry(const int* __restrict__ starts, const int* __restrict__ rows,
                                 const int* __restrict__ heads, const Value* __restrict__ carries,
                                 Value* __restrict__ y, Index y_step, int all_chunks,
                                 int vectors) {
    constexpr int FEW = 16;
    const Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x, step = Index(vectors) * ROWS;
    const Index chunk = at / step;
    const int lane = threadIdx.x % 32, within = at - chunk * step;
    int row = 0, count = 0;
    if (chunk < all_chunks) {
        row = heads[chunk];
        if (starts[row] / CHUNK == chunk - 1) count = (starts[row + 1] - 1) / CHUNK - chunk + 1;
    }
    Value sum = {};
    for (int i = 0; i < (count <= FEW ? count : 0); ++i) sum = sum + carries[at + i * step];
    for (unsigned many = __ballot_sync(WHOLE_WARP, count > FEW); many; many &= many - 1) {
        const int owner = __ffs(many) - 1, terms = __shfl_sync(WHOLE_WARP, count, owner);
        Value share = {};
#pragma unroll 4
        for (int i = lane; i < terms; i += 32) {
            share = share + carries[at - lane + owner + i * step];
        }
        share = group_sum<32>(share);
        if (lane == owner) sum = share;
    }
    if (count) {
        y += within / ROWS * y_step + Index(rows ? rows[row] : row) * ROWS + within % ROWS;
        *y = *y + sum;
    }
}
