// One-sided Jacobi on many matrices of any sizes in one launch. A QR by rotations comes first,
// heaviest column first, which about halves the sweeps.

constexpr int CHUNKS = GPU_LANE_DOUBLES / 2, OWN = CHUNKS / PARTS;

extern __shared__ double2 held[];
__shared__ double held_weights[2 * THREADS / GPU_LEAST_LANES], partials[2 * THREADS / WARP];
__shared__ unsigned short pivots[THREADS * GPU_LANE_DOUBLES / PARTS];

// A lane's share of a row: OWN pairs of real parts, and then those of any imaginary ones.
struct Row {
  double2 at[CHUNKS];
};

__device__ __forceinline__ void turn(double& p, double& q, double alpha, double x) {
  const double old = p;
  p = alpha * p + x * q, q = alpha * q - x * old;
}

__device__ __forceinline__ void turn(double& a, double& b, double& c, double& d, double alpha,
                                     double x, double y) {
  const double old_a = a, old_b = b;
  a = alpha * a + x * c - y * d, b = alpha * b + x * d + y * c;
  c = alpha * c - x * old_a - y * old_b, d = alpha * d - x * old_b + y * old_a;
}

// With beta = x + iy, p becomes alpha p + beta q, and q becomes alpha q - conj(beta) p.
__device__ __forceinline__ void turn(Row& p, Row& q, double alpha, double x, double y) {
#pragma unroll
  for (int k = 0; k < OWN; ++k) {
#if PARTS == 2
    turn(p.at[k].x, p.at[k + OWN].x, q.at[k].x, q.at[k + OWN].x, alpha, x, y);
    turn(p.at[k].y, p.at[k + OWN].y, q.at[k].y, q.at[k + OWN].y, alpha, x, y);
#else
    turn(p.at[k].x, q.at[k].x, alpha, x), turn(p.at[k].y, q.at[k].y, alpha, x);
#endif
  }
}

// Moves q's element c into p's element a, which keeps its phase.
__device__ __forceinline__ bool eliminate(Row& p, Row& q, double2& a, double2 c) {
  const double own = a.x * a.x + a.y * a.y, added = c.x * c.x + c.y * c.y;
  if (!(added > LEAST_WEIGHT * LEAST_WEIGHT)) return false;
  const double inverse = rsqrt(own + added), length = (own + added) * inverse;
  const double scale = own > LEAST_WEIGHT * LEAST_WEIGHT ? rsqrt(own) : 0;
  const double x = scale != 0 ? a.x * scale : 1, y = a.y * scale;
  const double alpha = scale != 0 ? own * scale * inverse : sqrt(own) * inverse;
  turn(p, q, alpha, (x * c.x + y * c.y) * inverse, (y * c.x - x * c.y) * inverse);
  a = make_double2(x * length, y * length);
  return true;
}

// A thread block's view of one matrix. A group of threads rotates one pair of rows at a time; its
// size is LANES if that is not 0. Every thread reaches every barrier, so a group without a pair
// goes through the motions. The pitch counts pairs of doubles.
template <int LANES>
struct Rotator {
  double2* rows;
  double* weights;
  int pitch, columns, any_lanes;
  double least;
  bool is_moving;

  __device__ int lanes() const { return LANES ? LANES : any_lanes; }
  __device__ int lane() const { return threadIdx.x % lanes(); }
  __device__ int group() const { return threadIdx.x / lanes(); }
  __device__ int groups() const { return THREADS / lanes(); }

  template <class Read>
  __device__ __forceinline__ void load(Row& row, const double2* from, bool is_live, Read read) const {
    const int left = is_live ? pitch / PARTS - lane() : 0;
#pragma unroll
    for (int k = 0; k < CHUNKS; ++k) {
      row.at[k] = make_double2(0, 0);
      if (k % OWN * lanes() < left)
        row.at[k] = read(from + lane() + k / OWN * (pitch / 2) + k % OWN * lanes());
    }
  }
  // Past the first cache, which does not see what other thread blocks have written.
  __device__ __forceinline__ void fetch(Row& row, int number, bool is_live) const {
    load(row, rows + i64(number) * pitch, is_live, [](const double2* at) { return __ldcg(at); });
  }
  __device__ __forceinline__ void recall(Row& row, int number, bool is_live) const {
    load(row, held + number * pitch, is_live, [](const double2* at) { return *at; });
  }
  __device__ __forceinline__ void store(const Row& row, double2* to) const {
    const int left = pitch / PARTS - lane();
#pragma unroll
    for (int k = 0; k < CHUNKS; ++k)
      if (k % OWN * lanes() < left)
        (to + lane() + k / OWN * (pitch / 2))[k % OWN * lanes()] = row.at[k];
  }
  __device__ __forceinline__ void hold(const Row& row, int number, double weight) const {
    store(row, held + number * pitch);
    if (lane() == 0) held_weights[number] = weight;
  }
  __device__ __forceinline__ void put_back(const Row& row, int number, double weight) const {
    store(row, rows + i64(number) * pitch);
    if (lane() == 0) weights[number] = weight;
  }

  // A held row's element in the column where row `pivot` eliminates; 0 if there is none.
  __device__ __forceinline__ double2 element(int number, int pivot, bool is_live) const {
    if (!is_live || pivot >= columns) return make_double2(0, 0);
    const double* at = (const double*)(held + number * pitch) + pivots[pivot];
    return make_double2(at[0], PARTS == 2 ? at[pitch] : 0);
  }

  __device__ __forceinline__ void await_group() const {
    if (lanes() > WARP) __syncthreads();
    else __syncwarp();
  }

  // Over the group. A barrier must come between two uses.
  template <int N>
  __device__ __forceinline__ void sum(double (&values)[N]) const {
#pragma unroll
    for (int step = (LANES && LANES < WARP ? LANES : WARP) / 2; step; step /= 2)
#pragma unroll
      for (int k = 0; k < N; ++k) values[k] += __shfl_xor_sync(0xffffffffu, values[k], step);
    if (lanes() <= WARP) return;
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (threadIdx.x % WARP == 0) partials[threadIdx.x / WARP * N + k] = values[k];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] = 0;
    for (int warp = 0; warp < lanes() / WARP; ++warp)
#pragma unroll
      for (int k = 0; k < N; ++k) values[k] += partials[(group() * lanes() / WARP + warp) * N + k];
  }

  __device__ __forceinline__ void weigh(const Row& p, const Row& q, double (&found)[2]) const {
#pragma unroll
    for (int k = 0; k < CHUNKS; ++k) {
      found[0] += p.at[k].x * p.at[k].x + p.at[k].y * p.at[k].y;
      found[1] += q.at[k].x * q.at[k].x + q.at[k].y * q.at[k].y;
    }
    sum(found);
  }

  // a and b are the rows' weights. If they move, the longer one ends up in p.
  __device__ __forceinline__ bool rotate(Row& p, Row& q, double& a, double& b) {
    double g[PARTS] = {}, odd[PARTS] = {};
#pragma unroll
    for (int k = 0; k < CHUNKS; ++k) {
      g[0] += p.at[k].x * q.at[k].x, odd[0] += p.at[k].y * q.at[k].y;
#if PARTS == 2
      const double2 other = q.at[(k + OWN) % CHUNKS];
      const double sign = k < OWN ? -1 : 1;
      g[1] += sign * p.at[k].x * other.x, odd[1] += sign * p.at[k].y * other.y;
#endif
    }
#pragma unroll
    for (int k = 0; k < PARTS; ++k) g[k] += odd[k];
    sum(g);
    const double overlap = g[0] * g[0] + (PARTS == 2 ? g[PARTS - 1] * g[PARTS - 1] : 0);
    const double longer = a < b ? b : a, shorter = a < b ? a : b, gap = 0.5 * (longer - shorter);
    if (!(shorter > least && overlap > 2 * pitch * TOLERANCE * a * b)) return false;
    const double reach = 0.5 * rsqrt(gap * gap + overlap), squared_cosine = 0.5 + gap * reach;
    const double secant = rsqrt(squared_cosine);
    double alpha = squared_cosine * secant, factor = reach * secant;
    const double shift = overlap * factor * secant;
    const bool moves = factor * factor * overlap * longer > SETTLED * shorter;
    is_moving |= moves;
    if (a < b && !moves) {  // an exchange could hide a pair from the last sweep
      factor = -factor, a -= shift, b += shift;
    } else {
      if (a < b) {
        const double inverse = rsqrt(overlap), cosine = alpha;
        alpha = factor * overlap * inverse, factor = cosine * inverse;
      }
      a = longer + shift, b = fmax(shorter - shift, SETTLED * shorter);
    }
    turn(p, q, alpha, factor * g[0], factor * g[PARTS - 1]);
    return true;
  }

  // Each pair among n rows, at most two for each group, in shared memory. Pairs come in order of
  // the sum of their numbers: modulo n in a sweep, and as it is in the QR.
  template <bool QR>
  __device__ __forceinline__ void among(int first, int n) {
    Row p, q;
    double found[2] = {};
    const int second = group() + groups();
    fetch(p, first + group(), group() < n), fetch(q, first + second, second < n);
    if (!QR) weigh(p, q, found);
    if (group() < n) hold(p, group(), found[0]);
    if (second < n) hold(q, second, found[1]);
    __syncthreads();
    for (int step = QR; step < (QR ? 2 * n - 2 : n); ++step) {
      const int pairs = QR ? min((step + 1) / 2, n - 1 - step / 2) : (n - 1 + step % 2) / 2;
      const bool is_live = group() < pairs;
      if (lanes() > WARP || threadIdx.x / WARP * WARP < pairs * lanes()) {
        int one = (step + 1) / 2 - 1 - group(), other = step / 2 + 1 + group();
        one += one < 0 ? n : 0, other -= other >= n ? n : 0;
        const int i = min(one, other), j = max(one, other);
        double a = is_live ? held_weights[i] : 0, b = is_live ? held_weights[j] : 0;
        recall(p, i, is_live), recall(q, j, is_live);
        double2 pivot = element(i, first + i, QR && is_live);
        const double2 below = element(j, first + i, QR && is_live);
        if (QR) await_group();
        if (QR ? eliminate(p, q, pivot, below) : rotate(p, q, a, b)) hold(p, i, a), hold(q, j, b);
      }
      __syncthreads();
    }
    for (int row = group(); row < n; row += groups())
      recall(p, row, true), put_back(p, first + row, held_weights[row]);
  }

  // Each of a full band of rows, in registers, meets each of n later rows in shared memory. In the
  // QR a later row must meet them in their order.
  template <bool QR>
  __device__ __forceinline__ void between(int first, int later, int n) {
    Row p, q;
    double found[2] = {};
    const int own = first + group();
    fetch(p, own, true), fetch(q, later + group(), group() < n);
    if (!QR) weigh(p, q, found);
    hold(q, group(), found[1]);
    if (QR) store(p, held + (groups() + group()) * pitch);
    __syncthreads();
    double2 pivot = element(groups() + group(), own, QR);
    for (int step = 0; step < (QR ? groups() + n - 1 : groups()); ++step) {
      const int j = QR ? step - group() : (group() + step) % groups();
      const bool is_live = 0 <= j && j < n;
      double b = is_live ? held_weights[j] : 0;
      recall(q, j, is_live);
      const double2 below = element(j, own, QR && is_live);
      if (QR) await_group();
      if (QR ? eliminate(p, q, pivot, below) : rotate(p, q, found[0], b)) hold(q, j, b);
      __syncthreads();
    }
    put_back(p, own, found[0]);
    if (group() < n) recall(q, group(), true), put_back(q, later + group(), held_weights[group()]);
  }

  // Rows are in bands of one for each group, unless all fit shared memory.
  __device__ int height(int n) const { return n <= 2 * groups() ? n : groups(); }

  template <bool QR>
  __device__ __forceinline__ void meet(int band, int other, int n) {
    const int first = min(band, other) * height(n), later = max(band, other) * height(n);
    if (first != later) between<QR>(first, later, min(height(n), n - later));
    else among<QR>(first, min(height(n), n - first));
    __syncthreads();
  }
};

// The thread blocks that share one matrix.
struct Team {
  int rank, size;
  unsigned *arrivals, awaited;

  __device__ void await() {
    __syncthreads();
    if (size == 1) return;
    awaited += size;
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(arrivals, 1);
      while (int(*(volatile unsigned*)arrivals - awaited) < 0) {}
      __threadfence();
    }
    __syncthreads();
  }
};

// Every member of a team finds the same order for itself.
__device__ inline void rank_columns(const double* x, int lines, int line, int columns) {
  double* heft = (double*)held;
  for (int j = threadIdx.x; j < columns; j += THREADS) {
    double sum = 0;
#pragma unroll 16
    for (int i = 0; i < lines; ++i) {
      const double value = __ldcg(x + i64(i) * line + j);
      sum += value * value;
    }
    heft[j] = sum;
  }
  __syncthreads();
  for (int j = threadIdx.x; j < columns; j += THREADS) {
    int rank = 0;
    for (int k = 0; k < columns; ++k) rank += heft[k] > heft[j] || (heft[k] == heft[j] && k < j);
    pivots[rank] = j;
  }
}

// Bands meet in the same order as rows do. `needed` is the count of sweeps that are known to be.
template <int LANES>
__device__ __noinline__ bool settle(Rotator<LANES> x, int n, Team team, unsigned* needed) {
  rank_columns((const double*)x.rows, n * PARTS, 2 * x.pitch / PARTS, x.columns);
  team.await();
  int bands = (n - 1) / x.height(n) + 1;
  for (int step = 0; step < 2 * bands - 1; ++step) {
    const int last = min(step / 2, (x.columns - 1) / x.height(n));
    for (int band = max(step - bands + 1, 0) + team.rank; band <= last; band += team.size)
      x.template meet<true>(band, step - band, n);
    team.await();
  }
  n = min(n, x.columns), bands = (n - 1) / x.height(n) + 1;
  for (int sweep = 1; sweep <= MOST_SWEEPS; ++sweep) {
    x.is_moving = false;
    for (int step = 0; step < bands; ++step) {
      for (int pair = team.rank; 2 * pair + step % 2 <= bands; pair += team.size)
        x.template meet<false>((step / 2 - pair + bands) % bands, ((step + 1) / 2 + pair) % bands, n);
      if (step == bands - 1 && __syncthreads_or(x.is_moving) && threadIdx.x == 0)
        atomicMax(needed, sweep + 1);
      team.await();
    }
    if (__ldcg(needed) <= sweep) return true;
  }
  return false;
}

// A seat is a matrix, a rank in its team, the team's size and the lanes of a group. Seats are taken
// in order, so only the last team can be waiting for members, and the teams before it will make
// room. `counts` start at zero: the seats taken, and for each matrix its arrivals and sweeps.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
orthogonalise(double* work, const i64* table, const int4* seats, const double* share,
              unsigned* counts) {
  __shared__ unsigned ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(counts, 1);
  __syncthreads();
  const int4 seat = seats[ticket];
  const i64* matrix = table + seat.x * MATRIX_FIELDS;
  const double weight = work[seat.x];
  if (!(weight > 0 && weight < 1 / LEAST_WEIGHT)) return;
  const Team team = {seat.y, seat.z, counts + 1 + 2 * seat.x, 0};
  const auto run = [&](auto x) {
    x = {(double2*)(work + matrix[START]), work + matrix[WEIGHTS], int(matrix[PITCH] / 2),
         int(matrix[COLUMNS]), seat.w, fmax(weight * *share, LEAST_WEIGHT), false};
    return settle(x, int(matrix[ROWS]), team, team.arrivals + 1);
  };
  const bool is_settled = seat.w == 8    ? run(Rotator<8>())
                          : seat.w == 16 ? run(Rotator<16>())
                          : seat.w == 32 ? run(Rotator<32>())
                          : seat.w == 64 ? run(Rotator<64>())
                                         : run(Rotator<0>());
  if (!is_settled && team.rank == 0 && threadIdx.x == 0) work[seat.x] = UNSETTLED;
}
