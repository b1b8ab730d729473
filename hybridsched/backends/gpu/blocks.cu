// The block-sparse kernels. model/blocks/program.py describes the table that they read, and
// block_source.py defines its constants, REAL, COMPLEX, the KERNEL to build and that one's shape.

typedef long long i64;

#if COMPLEX
struct alignas(2 * sizeof(REAL)) Value {
  REAL re, im;
};
__device__ inline void add_product(Value& sum, Value a, Value b) {
  sum.re = fma(a.re, b.re, fma(-a.im, b.im, sum.re));
  sum.im = fma(a.re, b.im, fma(a.im, b.re, sum.im));
}
__device__ inline Value operator+(Value a, Value b) { return {a.re + b.re, a.im + b.im}; }
#else
typedef REAL Value;
__device__ inline void add_product(Value& sum, Value a, Value b) { sum = fma(a, b, sum); }
#endif

struct Map {
  const int* words;
  int length;

  __device__ int operator()(unsigned index) const {
    int offset = 0, at = 0;
#pragma unroll 1
    for (; at + 1 < length; at += 2) {
      const unsigned extent = __ldg(words + at + 1), rest = index / extent;
      offset += (index - rest * extent) * __ldg(words + at);
      index = rest;
    }
    return length ? offset + index * __ldg(words + at) : 0;
  }

  // Several at once share each division: the reciprocal's quotient is at most one too small.
  template <int N>
  __device__ void operator()(unsigned (&index)[N], int (&offset)[N]) const {
    int at = 0;
#pragma unroll
    for (int i = 0; i < N; i++) offset[i] = 0;
#pragma unroll 1
    for (; at + 1 < length; at += 2) {
      const unsigned stride = __ldg(words + at), extent = __ldg(words + at + 1);
      const unsigned reciprocal = ~0u / extent;
#pragma unroll
      for (int i = 0; i < N; i++) {
        unsigned rest = __umulhi(index[i], reciprocal), digit = index[i] - rest * extent;
        if (digit >= extent) rest++, digit -= extent;
        offset[i] += digit * stride, index[i] = rest;
      }
    }
    const int stride = __ldg(words + at);
#pragma unroll
    for (int i = 0; i < N; i++) offset[i] += index[i] * stride;
  }
};

struct View {
  i64 start;
  Map outer, inner, batch;

  __device__ explicit View(const int* words) {
    constexpr int mask = (1 << MAP_BITS) - 1;
    const int lengths = __ldg(words + 1);
    start = __ldg(words) + (i64(lengths >> 3 * MAP_BITS) << START_BITS);
    outer = {words + 2, lengths & mask};
    inner = {outer.words + outer.length, lengths >> MAP_BITS & mask};
    batch = {inner.words + inner.length, lengths >> 2 * MAP_BITS & mask};
  }
  __device__ i64 origin(int index) const { return index ? start + batch(index) : start; }
};

struct Job {
  const int *words, *terms, *view, *context;
  int flags, number, m, n, depth;

  __device__ Job(const int* table, int tiles) {
    words = table + __ldg(table + tiles + 2 * i64(blockIdx.x));
    number = __ldg(table + tiles + 2 * i64(blockIdx.x) + 1);
    flags = __ldg(words + CONTEXT), context = table + (flags >> FLAG_BITS);
    terms = words + JOB_WORDS, view = terms + TERM_WORDS * __ldg(words + TERMS);
    m = __ldg(words + ROWS), n = __ldg(words + COLUMNS), depth = __ldg(words + DEPTH);
  }
  __device__ Value* buffer(Value* const* buffers, int role) const {
    return buffers[__ldg(context + role)];
  }
};

// Takes the next digit of a tile's number, and gives the tile's part of an extent.
struct Share {
  int first, count;

  __device__ Share(int& number, unsigned extent, unsigned most) : first(0), count(extent) {
    if (extent <= most) return;
    const unsigned tiles = (extent - 1) / most + 1;
    const unsigned length = min((extent - 1) / tiles / GRAIN * GRAIN + GRAIN, most);
    first = number % tiles * length, number /= tiles;
    count = min(length, extent - first);
  }
};

// Takes the first digit of a tile's number, and gives the tile's part of a split sum.
struct Part {
  int count, number, depth;

  __device__ Part(Job& job, int split) : number(0), depth(job.depth) {
    count = split && job.depth > split ? (job.depth - 1) / split + 1 : 1;
    if (count == 1) return;
    number = job.number % count, job.number /= count;
    depth = min(split, depth - number * split);
  }
};

// The last of a split sum's tiles to finish adds up all their parts, always in the same order.
__device__ __noinline__ void join_parts(int* counter, const Value* parts, int count,
                                        int slot_elements, Value* target, View out, Share rows,
                                        Share columns) {
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(counter, 1) == count - 1)) return;
  __threadfence();
  if (threadIdx.x == 0) *counter = 0;
  for (int at = threadIdx.x; at < rows.count * columns.count; at += THREADS) {
    Value sum = {};
#pragma unroll 8
    for (int part = 0; part < count; part++)
      sum = sum + load_fresh(parts + i64(part) * slot_elements + at);
    const int row = rows.first + at / columns.count, column = columns.first + at % columns.count;
    target[out.outer(row) + out.inner(column)] = sum;
  }
}

#define ARGUMENTS                                                                            \
  Value *const *buffers, int *table, int tiles, int tile_rows, int split, int slot_elements, \
      i64 scratch_offset

#if KERNEL == DIRECT

extern "C" __global__ __launch_bounds__(THREADS) void run(ARGUMENTS) {
  const Job job(table, tiles);
  const View out(job.view);
  const unsigned batches = __ldg(job.words + BATCHES), first = job.number * DIRECT_ELEMENTS;
  const unsigned end = min(first + DIRECT_ELEMENTS, batches * job.m * job.n);
  const unsigned fast = job.flags & BATCH_FAST ? batches : job.m;
  for (unsigned element = first + threadIdx.x; element < end; element += THREADS) {
    const unsigned inner = element % fast, column = element / fast % job.n;
    const unsigned slow = element / fast / job.n;
    const int batch = job.flags & BATCH_FAST ? inner : slow;
    const int row = job.flags & BATCH_FAST ? slow : inner;
    Value sum = {};
    for (const int* term = job.terms; term != job.view; term += TERM_WORDS) {
      const View a(table + term[0]), b(table + term[1]);
      const Value* x = job.buffer(buffers, 0) + a.origin(batch) + a.outer(row);
      const Value* y = job.buffer(buffers, 1) + b.origin(batch) + b.outer(column);
      for (int k = 0; k < term[2]; k++) add_product(sum, x[a.inner(k)], y[b.inner(k)]);
    }
    job.buffer(buffers, 2)[out.origin(batch) + out.outer(row) + out.inner(column)] = sum;
  }
}

#elif KERNEL == DOT

// Long sums into a few elements. Each warp takes a stretch of the depth, so that it waits for the
// views of its own terms only, and each thread keeps all the sums.
constexpr int WARPS = THREADS / 32;

__device__ inline REAL warp_sum(REAL value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

#if COMPLEX
__device__ inline Value warp_sum(Value value) { return {warp_sum(value.re), warp_sum(value.im)}; }
#endif

template <int SIDE, int AT_ONCE>
__device__ inline void sum_depth(const Job& job, const int* table, Value* const* buffers, int first,
                                 int depth, Value (*totals)[DOT_SIDE * DOT_SIDE]) {
  Value sums[SIDE][SIDE] = {};
  for (const int* term = job.terms; depth > 0; term += TERM_WORDS) {
    const int length = __ldg(term + 2), count = min(length - first, depth);
    if (count <= 0) {
      first -= length;
      continue;
    }
    const View a(table + __ldg(term)), b(table + __ldg(term + 1));
    const Value *x[SIDE], *y[SIDE];
#pragma unroll
    for (int i = 0; i < SIDE; i++) {
      x[i] = job.buffer(buffers, 0) + a.origin(job.number) + a.outer(min(i, job.m - 1));
      y[i] = job.buffer(buffers, 1) + b.origin(job.number) + b.outer(min(i, job.n - 1));
    }
    for (int k = threadIdx.x % 32; k < count; k += AT_ONCE * 32) {
      unsigned in_a[AT_ONCE], in_b[AT_ONCE];
      int at_a[AT_ONCE], at_b[AT_ONCE];
      Value left[AT_ONCE][SIDE], right[AT_ONCE][SIDE];
#pragma unroll
      for (int u = 0; u < AT_ONCE; u++) in_a[u] = in_b[u] = first + min(k + u * 32, count - 1);
      a.inner(in_a, at_a), b.inner(in_b, at_b);
#pragma unroll
      for (int u = 0; u < AT_ONCE; u++)
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
          const bool is_live = k + u * 32 < count;
          left[u][i] = is_live && i < job.m ? load_global(x[i] + at_a[u]) : Value{};
          right[u][i] = is_live && i < job.n ? load_global(y[i] + at_b[u]) : Value{};
        }
#pragma unroll
      for (int u = 0; u < AT_ONCE; u++)
#pragma unroll
        for (int i = 0; i < SIDE; i++)
#pragma unroll
          for (int j = 0; j < SIDE; j++) add_product(sums[i][j], left[u][i], right[u][j]);
    }
    first = 0, depth -= count;
  }
#pragma unroll
  for (int i = 0; i < SIDE; i++)
#pragma unroll
    for (int j = 0; j < SIDE; j++)
      if (i < job.m && j < job.n) {
        const Value sum = warp_sum(sums[i][j]);
        if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32][i * job.n + j] = sum;
      }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void run(ARGUMENTS) {
  __shared__ Value totals[WARPS][DOT_SIDE * DOT_SIDE];
  admit_next_kernel();
  Job job(table, tiles);
  const Part part(job, split);
  const Share columns(job.number, job.n, DOT_SIDE), rows(job.number, job.m, DOT_SIDE);
  const int at = threadIdx.x, stretch = (part.depth - 1) / WARPS + 1, before = at / 32 * stretch;
  const int first = part.number * split + before, depth = min(stretch, part.depth - before);
  if (job.m * job.n == 1) sum_depth<1, 8>(job, table, buffers, first, depth, totals);
  else sum_depth<DOT_SIDE, 2 - COMPLEX>(job, table, buffers, first, depth, totals);
  __syncthreads();

  const View out(job.view);
  Value* const whole = job.buffer(buffers, 2) + out.origin(job.number);
  Value* const slots = (Value*)((char*)buffers[WORKSPACE] + scratch_offset);
  if (at < job.m * job.n) {
    Value sum = {};
    for (int warp = 0; warp < WARPS; warp++) sum = sum + totals[warp][at];
    if (part.count > 1) slots[i64(blockIdx.x) * slot_elements + at] = sum;
    else whole[out.outer(at / job.n) + out.inner(at % job.n)] = sum;
  }
  if (part.count > 1) {
    const i64 leader = blockIdx.x - part.number;
    join_parts(table + tiles + 2 * i64(gridDim.x) + leader, slots + leader * slot_elements,
               part.count, slot_elements, whole, out, rows, columns);
  }
}

#elif KERNEL == THIN

// The right factors are a small operator, so that each column is a weighted sum of long runs.
constexpr int ROWS_AT_ONCE = 4;

struct Operator {
  Value weights[THIN_DEPTH][THIN_COLUMNS];
  const Value* sources[THIN_DEPTH];
  Map maps[THIN_DEPTH];
  int strides[THIN_DEPTH];
  Value* targets[THIN_COLUMNS];
};

template <int WIDTH, bool EVEN>
__device__ inline void sum_rows(const Operator& op, int depth, Share rows, int columns, Map out,
                                bool adds) {
  for (int top = threadIdx.x; top < rows.count; top += ROWS_AT_ONCE * THREADS) {
    Value sums[ROWS_AT_ONCE][WIDTH] = {};
    unsigned row[ROWS_AT_ONCE], index[ROWS_AT_ONCE];
    int offset[ROWS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < ROWS_AT_ONCE; i++)
      row[i] = rows.first + min(top + i * THREADS, rows.count - 1);
#pragma unroll(EVEN && sizeof(Value) < 16 ? 4 : 2)
    for (int k = 0; k < depth; k++) {
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; i++) index[i] = row[i], offset[i] = row[i] * op.strides[k];
      if (!EVEN) op.maps[k](index, offset);
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; i++) {
        const Value value = load_global(op.sources[k] + offset[i]);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) add_product(sums[i][j], value, op.weights[k][j]);
      }
    }
    out(row, offset);
#pragma unroll
    for (int j = 0; j < WIDTH; j++)
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; i++)
        if (j < columns && top + i * THREADS < rows.count) {
          Value* target = op.targets[j] + offset[i];
          *target = WIDTH == 1 && adds ? *target + sums[i][j] : sums[i][j];
        }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void run(ARGUMENTS) {
  __shared__ Operator op;
  admit_next_kernel();
  Job job(table, tiles);
  const Share columns(job.number, job.n, THIN_COLUMNS), rows(job.number, job.m, tile_rows);
  const View out(job.view);
  const int lane = threadIdx.x, last = THREADS - 1 - lane;
  bool is_even = true;
  const Value* weights[THIN_COLUMNS] = {};
  if (lane < job.depth) {
    const int* term = job.terms;
    int k = lane;
    for (; k >= __ldg(term + 2); term += TERM_WORDS) k -= __ldg(term + 2);
    const View a(table + __ldg(term)), b(table + __ldg(term + 1));
    const Value* line = job.buffer(buffers, 1) + b.origin(job.number) + b.inner(k);
    op.sources[lane] = job.buffer(buffers, 0) + a.origin(job.number) + a.inner(k);
    op.maps[lane] = a.outer, op.strides[lane] = __ldg(a.outer.words);
    is_even = a.outer.length == 1;
#pragma unroll
    for (int j = 0; j < THIN_COLUMNS; j++)
      if (j < columns.count) weights[j] = line + b.outer(columns.first + j);
  }
  if (last < columns.count)
    op.targets[last] =
        job.buffer(buffers, 2) + out.origin(job.number) + out.inner(columns.first + last);
  const bool adds = __ldg(job.context + 3);  // only copies do, and they have one column
  await_earlier_kernels();
  if (lane < job.depth)
#pragma unroll
    for (int j = 0; j < THIN_COLUMNS; j++)
      op.weights[lane][j] = weights[j] ? load_global(weights[j]) : Value{};
  if (!__syncthreads_and(is_even)) {
    if (columns.count == 1) sum_rows<1, false>(op, job.depth, rows, 1, out.outer, adds);
    else sum_rows<THIN_COLUMNS, false>(op, job.depth, rows, columns.count, out.outer, adds);
  } else if (columns.count == 1) sum_rows<1, true>(op, job.depth, rows, 1, out.outer, adds);
  else if (columns.count == 2) sum_rows<2, true>(op, job.depth, rows, 2, out.outer, adds);
  else sum_rows<THIN_COLUMNS, true>(op, job.depth, rows, columns.count, out.outer, adds);
}

#endif
