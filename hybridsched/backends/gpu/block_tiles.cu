// The tiled block product, which follows blocks.cu. A job's terms run on as one long sum, so short
// terms share a step, and loads follow the maps, so nothing is transposed beforehand. For loading,
// the 256 threads are 16 lanes of depth by 16 lanes of rows.

constexpr int WARP_ROWS = 2, WARP_COLUMNS = THREADS / 32 / WARP_ROWS;
// A warp's 16 by 8 fragments are spread over the tile, so that a partial tile loads all alike.
constexpr int ROW_PITCH = 16 * WARP_ROWS, COLUMN_PITCH = 8 * WARP_COLUMNS;
constexpr int HIGH = SIDE / ROW_PITCH, WIDE = SIDE / COLUMN_PITCH;
constexpr unsigned ROW_BYTES = DEPTH_STEP * sizeof(Value);
// A stage holds several sheets, each DEPTH_STEP deep, so that they share a barrier and its
// branches.
constexpr unsigned SHEET_BYTES = 2 * SIDE * ROW_BYTES;
constexpr unsigned STAGE_BYTES = SHEETS * SHEET_BYTES, STAGE_DEPTH = SHEETS * DEPTH_STEP;

// In a sheet, in bytes. No bank is hit twice by 16 rows of one depth, 16 depths of one row, or a
// fragment's 4 by 4. Places combine by exclusive or: place(r ^ s, k ^ l) = place(r, k) ^ place(s,
// l).
__device__ constexpr unsigned place(int row, int k) {
  const int twist = (row & 3) << 2 | (row >> 2 & 1) | ((row ^ row >> 2) & 2);
  return row * ROW_BYTES + (k ^ twist) * sizeof(Value);
}

// Addresses are carried from step to step, or the compiler would work them out anew in each.
__device__ inline unsigned next_stage(int stage) {
  return stage + 1 == STAGES ? STAGE_BYTES - STAGES * STAGE_BYTES : STAGE_BYTES;
}

// Where one depth of one factor lies. All threads work these out together, a round at a time, into
// a ring of two rounds that follows the stages.
struct alignas(16) Source {
  const Value* first;
  int rows;     // the stride of the rows if one loop covers them, else minus the view's place
  int is_live;  // past the end of the sum nothing is read, but an unmapped address would be slow
};
constexpr unsigned ROUND = THREADS / 2, ROUND_STEPS = ROUND / STAGE_DEPTH;
static_assert(ROUND_STEPS >= 2 && ROUND_STEPS + 1 >= STAGES, "a barrier must follow each filling");

__device__ inline Source* ring(int role, unsigned k) {
  return shared_at<Source>(shared_start() + STAGES * STAGE_BYTES) + role * 2 * ROUND +
         k % (2 * ROUND);
}

struct Walk {
  int term, k;
  int stride, run_end;  // of the even run of the last round; only large tiles have the registers

  __device__ void fill(int round, int depth, const int* table, const Value* buffer, int batch) {
    const int role = threadIdx.x / ROUND, at = round * ROUND + threadIdx.x % ROUND;
    Source source = {buffer, 0, false};
    if (SIDE == 128 && at < depth && k < run_end) {
      source = *ring(role, at - ROUND), source.first += i64(stride) * ROUND;
    } else if (at < depth) {
#pragma unroll 1
      for (int length; k >= (length = __ldg(table + term + 2)); term += TERM_WORDS) k -= length;
      const int where = __ldg(table + term + role);
      const View view(table + where);
      source.first += view.origin(batch) + view.inner(k), source.is_live = true;
      source.rows = view.outer.length == 1 ? __ldg(view.outer.words) : -where;
      stride = __ldg(view.inner.words), run_end = __ldg(table + term + 2);
      if (view.inner.length > 1) {
        const unsigned extent = __ldg(view.inner.words + 1);
        run_end = (k / extent + 1) * extent;
      }
    }
    *ring(role, at) = source;
    k += ROUND;
  }
};

// One thread's part in bringing one factor to shared memory.
template <int ROLE>
struct Feed {
  static constexpr int COUNT = SIDE / 16;
  int offsets[COUNT], known_rows, k;
  unsigned slot;

  __device__ static int row_of(int flags) {
    return flags & (ROLE ? RIGHT_DEPTH_FAST : LEFT_DEPTH_FAST) ? threadIdx.x / 16
                                                               : threadIdx.x % 16;
  }

  __device__ explicit Feed(int flags) : offsets{}, known_rows(0) {
    const int row = row_of(flags);
    // A thread's two columns of sums are made to lie four apart, so that four threads store a run.
    const int line = ROLE ? SIDE + ((row & 8) | (row & 3) << 1 | (row >> 2 & 1)) : row;
    k = threadIdx.x / 16 + threadIdx.x % 16 - row, slot = shared_start() + place(line, k);
  }

  // Rows past the tile's hold anything, since their sums are dropped. Depths past the end are zero.
  __device__ void copy(Source source, int sheet, int rows) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (i < 2 || i / 2 * 32 < rows)
        start_copy(shared_at<Value>(slot + sheet * SHEET_BYTES + 16 * ROW_BYTES * i),
                   source.first + offsets[i], source.is_live);
  }

  __device__ void fetch(const int* table, Share rows, int flags, int stage) {
    const Source* const sources = ring(ROLE, k);
    Source known[SHEETS];
    bool is_known = true;
#pragma unroll
    for (int sheet = 0; sheet < SHEETS; sheet++)
      known[sheet] = sources[sheet * DEPTH_STEP], is_known &= known[sheet].rows == known_rows;
    if (is_known) {
#pragma unroll
      for (int sheet = 0; sheet < SHEETS; sheet++) copy(known[sheet], sheet, rows.count);
    } else {
#pragma unroll 1
      for (int sheet = 0; sheet < SHEETS; sheet++) {
        const Source source = sources[sheet * DEPTH_STEP];
        if (source.rows != known_rows) {
          unsigned index[COUNT];
#pragma unroll
          for (int i = 0; i < COUNT; i++) {
            index[i] = rows.first + min(row_of(flags) + 16 * i, rows.count - 1);
            offsets[i] = index[i] * source.rows;
          }
          if (source.rows < 0) View(table - source.rows).outer(index, offsets);
          known_rows = source.rows;
        }
        copy(source, sheet, rows.count);
      }
    }
    k += STAGE_DEPTH, slot += next_stage(stage);
  }
};

// The element that lies `rows` further, a multiple of 16, and then differs by `row` and `k`.
__device__ inline Value staged(unsigned address, int rows, int row, int k) {
  return shared_at<Value>(
      address ^ place(0, place(row, k) % ROW_BYTES / sizeof(Value)))[(rows + row) * DEPTH_STEP];
}

#if TENSOR_CORES

// Single precision is widened, since TF32 would round it and the double units are as quick.
struct Fragment {
  double re[4], im[COMPLEX ? 4 : 1];

  __device__ void set(int i, Value value) {
#if COMPLEX
    re[i] = value.re, im[i] = value.im;
#else
    re[i] = value;
#endif
  }
  __device__ Value get(int i) const {
#if COMPLEX
    return {REAL(re[i]), REAL(im[i])};
#else
    return re[i];
#endif
  }
};

__device__ inline unsigned first_left(int top) {
  return place(top + threadIdx.x % 32 / 4, threadIdx.x % 4);
}
__device__ inline unsigned first_right(int first) { return first_left(SIDE + first); }

template <int KNOWN_HIGH, int KNOWN_WIDE>
__device__ inline void multiply(Fragment (&sums)[HIGH][WIDE], unsigned a, unsigned b, int high,
                                int wide) {
#pragma unroll
  for (int k = 0; k < DEPTH_STEP; k += 8) {
    Fragment right[WIDE];
#pragma unroll
    for (int j = 0; j < WIDE; j++)
#pragma unroll
      for (int e = 0; e < 2; e++) right[j].set(e, staged(b, j * COLUMN_PITCH, 0, k + 4 * e));
#pragma unroll
    for (int i = 0; i < HIGH; i++) {
      if (i >= (KNOWN_HIGH ? KNOWN_HIGH : high)) break;
      Fragment left;
#pragma unroll
      for (int e = 0; e < 4; e++) left.set(e, staged(a, i * ROW_PITCH, e % 2 * 8, k + e / 2 * 4));
#pragma unroll
      for (int j = 0; j < WIDE; j++) {
        if (j >= (KNOWN_WIDE ? KNOWN_WIDE : wide)) break;
        mma(sums[i][j].re, left.re, right[j].re);
#if COMPLEX
        const double negated[2] = {-right[j].im[0], -right[j].im[1]};
        mma(sums[i][j].im, left.re, right[j].im);
        mma(sums[i][j].re, left.im, negated);
        mma(sums[i][j].im, left.im, right[j].re);
#endif
      }
    }
  }
}

#else

// The same shares of the tile as above, summed by each thread alone.
struct Fragment {
  Value values[4];

  __device__ Value get(int i) const { return values[i]; }
};

__device__ inline unsigned first_left(int top) { return place(top + threadIdx.x % 32 / 4, 0); }
__device__ inline unsigned first_right(int first) {
  return place(SIDE + first + threadIdx.x % 4 * 2, 0);
}

template <int KNOWN_HIGH, int KNOWN_WIDE>
__device__ inline void multiply(Fragment (&sums)[HIGH][WIDE], unsigned a, unsigned b, int high,
                                int wide) {
#pragma unroll 2
  for (int k = 0; k < DEPTH_STEP; k++) {
    Value right[WIDE][2];
#pragma unroll
    for (int j = 0; j < WIDE; j++)
#pragma unroll
      for (int e = 0; e < 2; e++) right[j][e] = staged(b, j * COLUMN_PITCH, e, k);
#pragma unroll
    for (int i = 0; i < HIGH; i++) {
      if (i >= (KNOWN_HIGH ? KNOWN_HIGH : high)) break;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const Value left = staged(a, i * ROW_PITCH, 8 * half, k);
#pragma unroll
        for (int j = 0; j < WIDE; j++)
#pragma unroll
          for (int e = 0; e < 2; e++)
            add_product(sums[i][j].values[2 * half + e], left, right[j][e]);
      }
    }
  }
}

#endif

template <int KNOWN_HIGH, int KNOWN_WIDE>
__device__ inline void multiply_sheets(Fragment (&sums)[HIGH][WIDE], unsigned a, unsigned b) {
#pragma unroll
  for (int sheet = 0; sheet < SHEETS; sheet++)
    multiply<KNOWN_HIGH, KNOWN_WIDE>(sums, a + sheet * SHEET_BYTES, b + sheet * SHEET_BYTES, 0, 0);
}

// Tiles share a block evenly, so most are whole or lack one fragment a side. Without branches
// between their products, the next fragments are loaded in time. `depth` is what is left of the
// sum.
__device__ inline void multiply_stage(Fragment (&sums)[HIGH][WIDE], unsigned a, unsigned b,
                                      int high, int wide, int depth) {
  constexpr bool SEVERAL = TENSOR_CORES && HIGH > 1 && WIDE > 1;
  const int lack = depth > int(STAGE_DEPTH) - DEPTH_STEP ? (HIGH - high) * 8 + WIDE - wide : -1;
  if (lack == 0) multiply_sheets<HIGH, WIDE>(sums, a, b);
  else if (SEVERAL && lack == 1) multiply_sheets<HIGH, WIDE - 1>(sums, a, b);
  else if (SEVERAL && lack == 8) multiply_sheets<HIGH - 1, WIDE>(sums, a, b);
  else if (SEVERAL && lack == 9) multiply_sheets<HIGH - 1, WIDE - 1>(sums, a, b);
  else if (high > 0 && wide > 0)
#pragma unroll 1
    for (int sheet = 0; sheet < SHEETS && sheet * DEPTH_STEP < depth; sheet++)
      multiply<0, 0>(sums, a + sheet * SHEET_BYTES, b + sheet * SHEET_BYTES, high, wide);
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void run(ARGUMENTS) {
  admit_next_kernel();
  Job job(table, tiles);
  const Part own(job, split);
  const int parts = own.count, part = own.number, depth = own.depth;
  const Share columns(job.number, job.n, SIDE), rows(job.number, job.m, SIDE);
  const int batch = job.number, warp = threadIdx.x / 32;
  const int top = warp / WARP_COLUMNS * 16, first = warp % WARP_COLUMNS * 8;
  const int row = top + threadIdx.x % 32 / 4;
  const int high = (rows.count - top + ROW_PITCH - 1) / ROW_PITCH;
  const int wide = (columns.count - first + COLUMN_PITCH - 1) / COLUMN_PITCH;
  const Value* const buffer = job.buffer(buffers, threadIdx.x / ROUND);
  Walk walk = {int(job.terms - table), part * split + int(threadIdx.x % ROUND)};
  walk.fill(0, depth, table, buffer, batch);
  Feed<0> left(job.flags);
  Feed<1> right(job.flags);
  Fragment sums[HIGH][WIDE] = {};
  unsigned a = shared_start() + first_left(top), b = shared_start() + first_right(first);

  // Two warps share each tensor core. One meets the barrier before it fetches and the other after,
  // so that one has products to do while the other works out addresses.
  const bool waits_before = STAGES == 1 || warp < 4, waits_after = STAGES == 1 || warp >= 4;
  const int steps = (unsigned(depth) + STAGE_DEPTH - 1) / STAGE_DEPTH;
  const int ahead = STAGES - 2 + waits_before;
  int filling = 0, reading = 0;
  __syncthreads();
#pragma unroll 1
  for (int step = -ahead; step < steps; step++) {
    if (waits_before & step >= 0) await_copies<STAGES - 2>(), meet();
    if (const unsigned next = step + ahead; next < steps) {
      left.fetch(table, rows, job.flags, filling), right.fetch(table, columns, job.flags, filling);
      filling = filling + 1 == STAGES ? 0 : filling + 1;
      if (next % ROUND_STEPS == ROUND_STEPS - 1 && next + 1 < steps)
        walk.fill(next / ROUND_STEPS + 1, depth, table, buffer, batch);
    }
    end_copies();
    if (step < 0) continue;
    if (waits_after) await_copies<STAGES - 2>(), meet();
    multiply_stage(sums, a, b, high, wide, depth - step * int(STAGE_DEPTH));
    a += next_stage(reading), b += next_stage(reading);
    reading = reading + 1 == STAGES ? 0 : reading + 1;
  }

  const View out(job.view);
  Value* const whole = job.buffer(buffers, 2) + out.origin(batch);
  Value* const slots = (Value*)((char*)buffers[WORKSPACE] + scratch_offset);
  Value* const target = parts > 1 ? slots + i64(blockIdx.x) * slot_elements : whole;
  unsigned row_index[2 * HIGH], column_index[2 * WIDE];
  int row_offset[2 * HIGH], column_offset[2 * WIDE];
  auto row_of = [&](int i) { return row + i / 2 * ROW_PITCH + i % 2 * 8; };
  auto column_of = [&](int j) {
    return first + int(threadIdx.x % 4) + j / 2 * COLUMN_PITCH + j % 2 * 4;
  };
#pragma unroll
  for (int i = 0; i < 2 * HIGH; i++)
    row_index[i] = rows.first + row_of(i), row_offset[i] = row_of(i) * columns.count;
#pragma unroll
  for (int j = 0; j < 2 * WIDE; j++)
    column_index[j] = columns.first + column_of(j), column_offset[j] = column_of(j);
  if (parts == 1) out.outer(row_index, row_offset), out.inner(column_index, column_offset);
#pragma unroll
  for (int i = 0; i < 2 * HIGH; i++)
#pragma unroll
    for (int j = 0; j < 2 * WIDE; j++)
      if (row_of(i) < rows.count && column_of(j) < columns.count)
        target[row_offset[i] + column_offset[j]] = sums[i / 2][j / 2].get(i % 2 * 2 + j % 2);
  if (parts > 1) {
    const i64 leader = blockIdx.x - part;
    join_parts(table + tiles + 2 * i64(gridDim.x) + leader, slots + leader * slot_elements, parts,
               slot_elements, whole, out, rows, columns);
  }
}
