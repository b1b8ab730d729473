// The loops of a tiled kernel. Each summand is a rendered struct T, which knows its sizes, how to
// load a step of each operand, and where a row or a column of its tile belongs.
//
// A warp has T::M by T::N pieces of 16 by 8 sums. Of each, a lane has the rows lane / 4 and 8
// further on, and the columns lane % 4 * 2 and the next, as the tensor cores lay them out.

#if TENSOR_CORES
typedef double Real;  // also for single precision, which TF32 would round
#else
typedef REAL Real;
#endif

struct Piece {
  Real re[4], im[4];

  __device__ Value operator[](int i) const {
#if COMPLEX
    return {(REAL)re[i], (REAL)im[i]};
#else
    return re[i];
#endif
  }
};

template <int SIZE>
struct Fragment {
  Real re[SIZE], im[SIZE];

  __device__ void set(int i, Value value) {
#if COMPLEX
    re[i] = value.re, im[i] = value.im;
#else
    re[i] = value;
#endif
  }
};

// c += a b for a piece, over DEPTH terms.
template <int DEPTH>
__device__ inline void mma(Real* c, const Real* a, const Real* b) {
#if TENSOR_CORES == 90
  if constexpr (DEPTH == 8)
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
  else
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
        : "d"(a[0]), "d"(a[1]), "d"(b[0]));
#elif TENSOR_CORES == 80
#pragma unroll
  for (int i = 0; i < DEPTH / 2; i++)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(b[i / 2]));
#else
#pragma unroll
  for (int i = 0; i < 4; i++) c[i] += a[i / 2] * b[i % 2];
#endif
}

// A step's terms from FIRST up to LAST. `a` and `b` point at the warp's first row and column.
template <class T, int FIRST, int LAST>
__device__ inline void multiply(Piece (&sums)[T::M][T::N], const Value* a, const Value* b) {
  if constexpr (FIRST < LAST) {
    constexpr int DEPTH = !TENSOR_CORES ? 1 : LAST - FIRST > 4 ? 8 : 4;
    constexpr int A_SIZE = TENSOR_CORES ? DEPTH / 2 : 2, B_SIZE = TENSOR_CORES ? DEPTH / 4 : 2;
    const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    // A lane's `i`th value along the depth; the step may end within a fragment.
    const auto read = [&](const Value* row, int stride, int i) {
      const int k = FIRST + 4 * i + (TENSOR_CORES ? member : 0);
      return FIRST + 4 * i + 3 < LAST || k < LAST ? row[k * stride] : Value{};
    };
    Fragment<B_SIZE> right[T::N];
#pragma unroll
    for (int n = 0; n < T::N; n++)
#pragma unroll
      for (int i = 0; i < B_SIZE; i++) {
        const int column = 8 * n + (TENSOR_CORES ? group : 2 * member + i);
        right[n].set(i, read(b + column * T::B_ROW, T::B_DEPTH, TENSOR_CORES ? i : 0));
      }
#pragma unroll
    for (int m = 0; m < T::M; m++) {
      Fragment<A_SIZE> left;
#pragma unroll
      for (int i = 0; i < A_SIZE; i++)
        left.set(i, read(a + (16 * m + i % 2 * 8 + group) * T::A_ROW, T::A_DEPTH, i / 2));
#pragma unroll
      for (int n = 0; n < T::N; n++) {
        mma<DEPTH>(sums[m][n].re, left.re, right[n].re);
        if (COMPLEX) mma<DEPTH>(sums[m][n].im, left.re, right[n].im);
      }
#if COMPLEX
#pragma unroll
      for (int i = 0; i < A_SIZE; i++) left.re[i] = -left.im[i];
#pragma unroll
      for (int n = 0; n < T::N; n++) {
        mma<DEPTH>(sums[m][n].re, left.re, right[n].im);
        mma<DEPTH>(sums[m][n].im, left.im, right[n].re);
      }
#endif
    }
    multiply<T, FIRST + DEPTH, LAST>(sums, a, b);
  }
}

// Writes the sums to the output or to the staged tile, whichever T's rows and columns point into.
template <class T, bool ADDS>
__device__ inline void scatter(Value* to, const Piece (&sums)[T::M][T::N], int row, int column,
                               const Place& place, const Arrays& arrays) {
  const Value factor = T::factor(arrays);
  const auto scaled = [&](Value x) { return T::IS_SCALED ? multiply_add(x, factor, Value{}) : x; };
  Index at_column[T::N][2];
  bool has_column[T::N][2];
#pragma unroll
  for (int n = 0; n < T::N; n++)
#pragma unroll
    for (int j = 0; j < 2; j++)
      has_column[n][j] = T::column(column + 8 * n + j, place, at_column[n][j]);
#pragma unroll
  for (int i = 0; i < 2 * T::M; i++) {
    Index at_row;
    const bool has_row = T::row(row + 8 * i, place, at_row);
    Value* const line = to + at_row;
#pragma unroll
    for (int n = 0; n < T::N; n++) {
      const Value x = scaled(sums[i / 2][n][i % 2 * 2]), y = scaled(sums[i / 2][n][i % 2 * 2 + 1]);
      constexpr bool PASSES = STREAMS && !STAGED;
      if constexpr (T::HAS_PAIRS) {
        if (has_row && has_column[n][0]) store<ADDS, PASSES, 2>(line + at_column[n][0], {x, y});
      } else {
        if (has_row && has_column[n][0]) store<ADDS, PASSES, 1>(line + at_column[n][0], {x});
        if (has_row && has_column[n][1]) store<ADDS, PASSES, 1>(line + at_column[n][1], {y});
      }
    }
  }
}

// A unit is a tile, with one part of its sum if that is split. A block's loads run STAGES - 1
// steps ahead of its products, from one unit into the next.
template <class T>
__device__ inline void sum_units(const Arrays& arrays) {
  Value* const a_stages = memory + STAGES_START;
  Value* const b_stages = a_stages + (T::A_STAYS ? 1 : STAGES) * T::A_SIZE;
  const int warp = threadIdx.x / 32;
  const int row = warp % T::WARP_ROWS * 16 * T::M, column = warp / T::WARP_ROWS * 8 * T::N;
  constexpr int PART = (T::STEPS + SPLITS - 1) / SPLITS;
  const auto first_step = [](unsigned unit) { return SPLITS == 1 ? 0 : int(unit / TILES) * PART; };
  const auto last_step = [&](unsigned unit) { return min(first_step(unit) + PART, T::STEPS); };

  unsigned next_unit = blockIdx.x;
  int next_step = first_step(next_unit), next_stage = 0;
  Place next_tile = locate_tile(next_unit % TILES);
  bool has_next = true;
  if (T::A_STAYS) T::load_a(a_stages, arrays, next_tile, true);
  if (T::B_STAYS) T::load_b(b_stages, arrays, next_tile, true);
  const auto load_a = [&] {
    const Place place = T::locate_step(next_step, next_tile);
    if (!T::A_STAYS) T::load_a(a_stages + next_stage * T::A_SIZE, arrays, place, has_next);
  };
  const auto load_b = [&] {
    const Place place = T::locate_step(next_step, next_tile);
    if (!T::B_STAYS) T::load_b(b_stages + next_stage * T::B_SIZE, arrays, place, has_next);
  };
  const auto advance = [&] {
    end_copies();
    next_stage = next_stage + 1 == STAGES ? 0 : next_stage + 1;
    if (next_step + 1 < last_step(next_unit)) {
      next_step++;
      return;
    }
    has_next = BLOCKS < TILES * SPLITS && next_unit + BLOCKS < TILES * SPLITS;
    if (has_next) {
      next_unit += BLOCKS;
      next_step = first_step(next_unit);
      next_tile = locate_tile(next_unit % TILES);
    }
  };
  const auto fetch = [&] { load_a(), load_b(), advance(); };
#pragma unroll 1
  for (int i = 0; i < STAGES - 1; i++) fetch();

  int stage = 0;
  unsigned unit = blockIdx.x;
#pragma unroll 1
  do {
    Piece sums[T::M][T::N] = {};
#pragma unroll 1
    for (int steps = last_step(unit) - first_step(unit); steps > 0; steps--) {
      if (STAGES == 1) {
        if (BLOCKS < TILES * SPLITS || PART > 1) __syncthreads();
        fetch();
      }
      await_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
      const Value* a = a_stages + (T::A_STAYS ? 0 : stage * T::A_SIZE) + row * T::A_ROW;
      const Value* b = b_stages + (T::B_STAYS ? 0 : stage * T::B_SIZE) + column * T::B_ROW;
      if constexpr (STAGES > 1 && T::DEPTH > 8 && PART > 4) {
        // In a long sum, the tensor cores work while the copies are issued.
        constexpr int MIDDLE = T::DEPTH >= 16 ? 16 : 8;
        multiply<T, 0, 8>(sums, a, b);
        load_a();
        multiply<T, 8, MIDDLE>(sums, a, b);
        load_b();
        multiply<T, MIDDLE, T::DEPTH>(sums, a, b);
        advance();
      } else {
        if (STAGES > 1) fetch();
        multiply<T, 0, T::DEPTH>(sums, a, b);
      }
      stage = stage + 1 == STAGES ? 0 : stage + 1;
    }

    const Place place = locate_tile(unit % TILES);
    const int my_row = row + threadIdx.x % 32 / 4, my_column = column + threadIdx.x % 4 * 2;
    Value* const output = arrays.output + place.at[ARRAYS - 1] + (Index)(unit / TILES) * PART_SIZE;
    const bool adds = SPLITS == 1 && arrays.adds;
#if STAGED
    if (STAGES_START == 0) __syncthreads();  // the tile takes the place of the stages
    scatter<T, !T::IS_FIRST>(memory, sums, my_row, my_column, place, arrays);
    __syncthreads();
    if (T::IS_LAST) adds ? store_tile<true>(output, place) : store_tile<false>(output, place);
#else
    adds ? scatter<T, true>(output, sums, my_row, my_column, place, arrays)
         : scatter<T, false>(output, sums, my_row, my_column, place, arrays);
#endif
  } while (BLOCKS < TILES * SPLITS && (unit += BLOCKS) < TILES * SPLITS);
}

#if SPLITS > 1
// Adds the parts up, always in the same order. Each warp takes every eighth part of 32 elements.
extern "C" __global__ void __launch_bounds__(256)
finish(const Value* parts, Value* output, int adds) {
  const int element = blockIdx.x * 32 + threadIdx.x % 32;
  Value sum = {};
  if (element < PART_SIZE)
#pragma unroll 4
    for (int part = threadIdx.x / 32; part < SPLITS; part += 8)
      sum = sum + parts[part * PART_SIZE + element];
  memory[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || element >= PART_SIZE) return;
  for (int warp = 1; warp < 8; warp++) sum = sum + memory[32 * warp + threadIdx.x];
  Value* to = output + output_offset(element);
  *to = adds ? *to + sum : sum;
}
#endif
