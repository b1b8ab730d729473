// One-sided Jacobi on many matrices of any sizes in one launch, and the copies to and from its
// workspace. The layout and the constants are those of model/blocks/rows.py; PARTS is 1 or 2.

typedef long long i64;

constexpr int WARP = 32, CHUNKS = GPU_LANE_DOUBLES / 2, OWN = CHUNKS / PARTS;
constexpr int MOST_ROWS = 2 * THREADS / GPU_LEAST_LANES;

__device__ inline double warp_sum(double value, int lanes) {
  for (int step = lanes / 2; step; step /= 2) value += __shfl_xor_sync(0xffffffffu, value, step);
  return value;
}

// Several thread blocks share a box, each taking every so many of its elements.
struct Box {
  const i64 *box, *matrix;
  unsigned first, stride, elements, length;

  __device__ Box(const i64* boxes, const i64* table, int shares) {
    box = boxes + i64(blockIdx.x / shares) * BOX_FIELDS;
    matrix = table + box[MATRIX] * MATRIX_FIELDS;
    first = blockIdx.x % shares * blockDim.x + threadIdx.x, stride = shares * blockDim.x;
    length = box[LENGTH], elements = box[COUNT] * length;
  }
  __device__ i64 in_tensor(i64 i, i64 j) const {
    return PARTS * (box[BLOCK] + i * box[DOWN] + j * box[ACROSS]);
  }
  __device__ i64 in_work(i64 i, i64 j, int part) const {
    return matrix[START] + box[CORNER] + i * matrix[PITCH] + part * (matrix[PITCH] / 2) + j;
  }
};

extern "C" __global__ void gather(double* __restrict__ work, const i64* table, const i64* boxes,
                                  const double* factors, const double* tensor, int shares) {
  const Box x(boxes, table, shares);
  const unsigned repeat = x.box[REPEAT], period = x.box[PERIOD];
  double weight = 0;
  for (unsigned at = x.first; at < x.elements; at += x.stride) {
    const unsigned i = at / x.length, j = at % x.length;
    const double factor = factors[x.box[FIRST] + i / repeat % period];
    for (int part = 0; part < PARTS; ++part) {
      const double value = factor * tensor[x.in_tensor(i, j) + part];
      work[x.in_work(i, j, part)] = value;
      weight += value * value;
    }
  }
  weight = warp_sum(weight, WARP);
  if (threadIdx.x % WARP == 0 && weight != 0) atomicAdd(work + x.box[MATRIX], weight);
}

extern "C" __global__ void scatter(const double* work, const i64* table, const i64* boxes,
                                   const i64* order, const double* factors, const double* scales,
                                   double* __restrict__ tensor, double* __restrict__ adjoint,
                                   int shares) {
  const Box x(boxes, table, shares);
  for (unsigned at = x.first; at < x.elements; at += x.stride) {
    const unsigned i = at / x.length, j = at % x.length;
    for (int part = 0; part < PARTS; ++part) {
      const double value = factors[x.box[FIRST] + i] * work[x.in_work(order[x.box[FIRST] + i], j, part)];
      tensor[x.in_tensor(i, j) + part] = value;
      adjoint[x.in_tensor(i, j) + part] = (1 - 2 * part) * scales[x.box[MATRIX]] * value;
    }
  }
}

// A lane's share of a row: OWN pairs of real parts, and then those of any imaginary ones.
struct Row {
  double2 at[CHUNKS];
};

// A thread block's view of one matrix. `lanes` threads make a group, which rotates one pair of
// rows at a time. Every thread reaches every barrier, so a group without a pair goes through the
// motions. Rows are counted in pairs of doubles.
struct Rotator {
  double2 *rows, *held;
  double *weights, *held_weights, *partials;
  int pitch, lanes, lane, group, groups;
  double least;
  bool is_moving;

  template <class Read>
  __device__ __forceinline__ void load(Row& row, bool is_live, Read read) const {
#pragma unroll
    for (int k = 0; k < CHUNKS; ++k) {
      const int place = k % OWN * lanes + lane;
      row.at[k] = make_double2(0, 0);
      if (is_live && place < pitch / PARTS) row.at[k] = read(k / OWN * (pitch / 2) + place);
    }
  }
  // Past the first cache, which does not see what other thread blocks have written.
  __device__ __forceinline__ void fetch(Row& row, int number, bool is_live) const {
    load(row, is_live, [&](int place) { return __ldcg(rows + i64(number) * pitch + place); });
  }
  __device__ __forceinline__ void recall(Row& row, int number, bool is_live) const {
    load(row, is_live, [&](int place) { return held[number * pitch + place]; });
  }
  __device__ __forceinline__ void store(const Row& row, double2* to) const {
#pragma unroll
    for (int k = 0; k < CHUNKS; ++k) {
      const int place = k % OWN * lanes + lane;
      if (place < pitch / PARTS) to[k / OWN * (pitch / 2) + place] = row.at[k];
    }
  }

  // Over the group. A barrier must come between two uses.
  template <int N>
  __device__ __forceinline__ void sum(double (&values)[N]) const {
    for (int step = min(lanes, WARP) / 2; step; step /= 2)
#pragma unroll
      for (int k = 0; k < N; ++k) values[k] += __shfl_xor_sync(0xffffffffu, values[k], step);
    if (lanes <= WARP) return;
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (lane % WARP == 0) partials[threadIdx.x / WARP * N + k] = values[k];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] = 0;
    for (int warp = group * (lanes / WARP); warp < (group + 1) * (lanes / WARP); ++warp)
#pragma unroll
      for (int k = 0; k < N; ++k) values[k] += partials[warp * N + k];
  }

  __device__ __forceinline__ void weigh(const Row& p, const Row& q, double (&found)[2]) const {
    found[0] = found[1] = 0;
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
    const double longer = fmax(a, b), shorter = fmin(a, b), gap = 0.5 * (longer - shorter);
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
      const double inverse = rsqrt(overlap), cosine = alpha;
      if (a < b) alpha = factor * overlap * inverse, factor = cosine * inverse;
      a = longer + shift, b = fmax(shorter - shift, SETTLED * shorter);
    }
    const double x = factor * g[0], y = factor * g[PARTS - 1];
#pragma unroll
    for (int k = 0; k < OWN; ++k) {
#if PARTS == 2
      turn(p.at[k].x, p.at[k + OWN].x, q.at[k].x, q.at[k + OWN].x, alpha, x, y);
      turn(p.at[k].y, p.at[k + OWN].y, q.at[k].y, q.at[k + OWN].y, alpha, x, y);
#else
      turn(p.at[k].x, q.at[k].x, alpha, x), turn(p.at[k].y, q.at[k].y, alpha, x);
#endif
    }
    return true;
  }
  static __device__ __forceinline__ void turn(double& p, double& q, double alpha, double x) {
    const double old = p;
    p = alpha * p + x * q, q = alpha * q - x * old;
  }
  static __device__ __forceinline__ void turn(double& a, double& b, double& c, double& d,
                                              double alpha, double x, double y) {
    const double old_a = a, old_b = b;
    a = alpha * a + x * c - y * d, b = alpha * b + x * d + y * c;
    c = alpha * c - x * old_a - y * old_b, d = alpha * d - x * old_b + y * old_a;
  }

  // One sweep over the pairs among n rows, at most two for each group, in shared memory. Pairs come
  // in order of the sum of their numbers modulo n.
  __device__ __forceinline__ void among(int first, int n) {
    Row p, q;
    double found[2];
    const int second = group + groups;
    fetch(p, first + group, group < n), fetch(q, first + second, second < n);
    weigh(p, q, found);
    if (group < n) store(p, held + group * pitch);
    if (second < n) store(q, held + second * pitch);
    if (lane == 0) held_weights[group] = found[0], held_weights[second] = found[1];
    __syncthreads();
    for (int step = 0; step < n; ++step) {
      const int pairs = (n - 1 + step % 2) / 2;
      const bool is_live = group < pairs;
      if (lanes > WARP || threadIdx.x / WARP * WARP < pairs * lanes) {
        int one = (step + 1) / 2 - 1 - group, other = step / 2 + 1 + group;
        one += one < 0 ? n : 0, other -= other >= n ? n : 0;
        const int i = min(one, other), j = max(one, other);
        double a = is_live ? held_weights[i] : 0, b = is_live ? held_weights[j] : 0;
        recall(p, i, is_live), recall(q, j, is_live);
        if (rotate(p, q, a, b)) {
          store(p, held + i * pitch), store(q, held + j * pitch);
          if (lane == 0) held_weights[i] = a, held_weights[j] = b;
        }
      }
      __syncthreads();
    }
    for (int row = group; row < n; row += groups) put_back(row, first + row);
  }

  // Each of a full band of rows, in registers, meets each of n later rows in shared memory.
  __device__ __forceinline__ void between(int first, int later, int n) {
    Row p, q;
    double found[2];
    fetch(p, first + group, true), fetch(q, later + group, group < n);
    weigh(p, q, found);
    store(q, held + group * pitch);
    if (lane == 0) held_weights[group] = found[1];
    __syncthreads();
    for (int step = 0; step < groups; ++step) {
      const int j = (group + step) & (groups - 1);
      double b = held_weights[j];
      recall(q, j, j < n);
      if (rotate(p, q, found[0], b)) {
        store(q, held + j * pitch);
        if (lane == 0) held_weights[j] = b;
      }
      __syncthreads();
    }
    store(p, rows + i64(first + group) * pitch);
    if (lane == 0) __stcg(weights + first + group, found[0]);
    if (group < n) put_back(group, later + group);
  }

  __device__ __forceinline__ void put_back(int from, int to) const {
    Row row;
    recall(row, from, true);
    store(row, rows + i64(to) * pitch);
    if (lane == 0) __stcg(weights + to, held_weights[from]);
  }
};

// Waits until so many arrivals have been counted, with this one.
__device__ inline void await_team(unsigned* count, unsigned arrivals, int team) {
  __syncthreads();
  if (team == 1) return;
  if (threadIdx.x == 0) {
    __threadfence();
    atomicAdd(count, 1);
    while (int(*(volatile unsigned*)count - arrivals) < 0) {}
    __threadfence();
  }
  __syncthreads();
}

// A team of thread blocks takes each matrix, whose rows are in bands of one for each group. Bands
// meet in the same order as rows do. A seat is a matrix, a rank in its team, the team's size and
// the lanes of a group. Seats are taken in order, so only the last team can be waiting for members,
// and the teams before it will make room. `counts` are zero: the seats taken, and for each matrix
// its team's arrivals and the sweeps that it needs.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
orthogonalise(double* work, const i64* table, const int4* seats, const double* share,
              unsigned* counts) {
  extern __shared__ double2 held[];
  __shared__ double held_weights[MOST_ROWS], partials[2 * THREADS / WARP];
  __shared__ unsigned ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(counts, 1);
  __syncthreads();
  const int4 seat = seats[ticket];
  const i64* matrix = table + seat.x * MATRIX_FIELDS;
  const double weight = work[seat.x];
  if (!(weight > 0 && weight < 1 / LEAST_WEIGHT)) return;
  const int rank = seat.y, team = seat.z, lanes = seat.w, n = matrix[ROWS];
  Rotator x = {(double2*)(work + matrix[START]), held, work + matrix[WEIGHTS], held_weights, partials,
               int(matrix[PITCH] / 2), lanes, int(threadIdx.x) % lanes, int(threadIdx.x) / lanes,
               THREADS / lanes, fmax(weight * *share, LEAST_WEIGHT), false};
  const int height = n <= 2 * x.groups ? n : x.groups, bands = (n + height - 1) / height;
  unsigned *arrivals = counts + 1 + 2 * seat.x, *needed = arrivals + 1, awaited = 0;
  for (int sweep = 1; sweep <= MOST_SWEEPS; ++sweep) {
    x.is_moving = false;
    for (int step = 0; step < bands; ++step) {
      // The first and the last meeting of a step may be of a band with itself.
      for (int pair = rank; 2 * pair + step % 2 <= bands; pair += team) {
        const int one = (step / 2 - pair + bands) % bands, other = ((step + 1) / 2 + pair) % bands;
        const int first = min(one, other) * height, later = max(one, other) * height;
        if (first != later) x.between(first, later, min(height, n - later));
        else x.among(first, min(height, n - first));
        __syncthreads();
      }
      if (step == bands - 1 && __syncthreads_or(x.is_moving) && threadIdx.x == 0)
        atomicMax(needed, sweep + 1);
      await_team(arrivals, awaited += team, team);
    }
    if (__ldcg(needed) <= sweep) return;
  }
  if (rank == 0 && threadIdx.x == 0) work[seat.x] = UNSETTLED;
}
