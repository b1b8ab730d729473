// Factorisations of contiguous stacks of N by N matrices, in registers. LANES lanes share a matrix,
// and a warp moves all its matrices together through shared memory, so that accesses coalesce.
// Each matrix has ROOM values there, an odd number against bank conflicts.

const int MATRICES = 32 / LANES;
const int TURNS = (MATRICES * N * N + 31) / 32;

struct Share {
  int lane, member, elements;
  i64 first, entry;
  Value *stage, *own;

  __device__ explicit Share(const Job& job) {
    const int warp = threadIdx.x / 32;
    lane = threadIdx.x % 32, member = lane % LANES;
    first = ((i64)blockIdx.x * WARPS + warp) * MATRICES, entry = first + lane / LANES;
    elements = (int)min(job.count - first, (i64)MATRICES) * N * N;
    stage = shared_values() + warp * MATRICES * ROOM, own = stage + lane / LANES * ROOM;
  }

  // Calls back with an element's offset in the stack, its matrix's room, its row and its column.
  template <class Visit>
  __device__ void each_element(Visit visit) const {
#pragma unroll 16
    for (int turn = 0; turn < TURNS; turn++) {
      const unsigned at = 32 * turn + lane, row = at / N;
      if ((int)at < elements) visit(at, stage + row / N * ROOM, row % N, at % N);
    }
  }
};

#if IS_CHOLESKY
const int ROWS = (N + LANES - 1) / LANES;

__device__ inline int packed(int i, int j) { return i * (i + 1) / 2 + j; }

// The upper factor is the transpose of the transpose's lower one.
extern "C" __global__ void __launch_bounds__(32 * WARPS) tiny(const Job job) {
  const Share share(job);
  if (share.first >= job.count) return;
  const Value* source = (const Value*)job.firsts[FIELD_A] + share.first * N * N;
  Value* target = (Value*)job.firsts[FIELD_FACTOR] + share.first * N * N;
  share.each_element([&](int at, Value* room, int p, int q) {
    const int i = IS_LOWER ? p : q, j = IS_LOWER ? q : p;
    if (j <= i) start_copy(room + packed(i, j), source + at, true);
  });
  end_copies();
  await_copies<0>();
  __syncwarp();

  // What lands above the diagonal belongs to other rows, and is never used.
  Value x[ROWS][N];
  Value* rows[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    rows[r] = share.own + packed(min(r * LANES + share.member, N - 1), 0);
#pragma unroll
    for (int j = 0; j < N; j++)
      if (j < (r + 1) * LANES) x[r][j] = rows[r][j];
  }
  __syncwarp();
  int status = 0;
#pragma unroll
  for (int k = 0; k < N; k++) {
    Real pivot = real_part(x[k / LANES][k]);
    if (LANES > 1) pivot = from_lane(pivot, k % LANES, LANES);
    if (!status && !is_positive(pivot)) status = k + 1;
    const Root root(pivot);
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      const int i = r * LANES + share.member;
      if (r < k / LANES) continue;
      x[r][k] = i == k ? value_of(root.value) : x[r][k] * root.inverse;
      if (k <= i && i < N) rows[r][k] = x[r][k];
    }
    if (LANES > 1) __syncwarp();
#pragma unroll
    for (int j = 0; j < N; j++) {
      if (j <= k) continue;
      const Value y = conjugate(LANES > 1 ? share.own[packed(j, k)] : x[j / LANES][k]);
#pragma unroll
      for (int r = 0; r < ROWS; r++)
        if (r >= j / LANES) subtract_product(x[r][j], x[r][k], y);
    }
  }
  if (share.entry < job.count && !share.member) job.report(share.entry, status);
  __syncwarp();
  share.each_element([&](int at, Value* room, int p, int q) {
    const int i = IS_LOWER ? p : q, j = IS_LOWER ? q : p;
    target[at] = j <= i ? room[packed(i, j)] : value_of(0);
  });
  __syncwarp();
  if (status && share.entry < job.count)
    for (int at = share.member; at < N * N; at += LANES)
      target[share.lane / LANES * N * N + at] = spoilt();
}

#else
const int PITCH = N | 1;

// A lane keeps one row throughout, and exchanges only change its `place`.
extern "C" __global__ void __launch_bounds__(32 * WARPS) tiny(const Job job) {
  const Share share(job);
  if (share.first >= job.count) return;
  const Value* source = (const Value*)job.firsts[FIELD_A] + share.first * N * N;
  Value* target = (Value*)job.firsts[FIELD_FACTOR] + share.first * N * N;
  share.each_element([&](int at, Value* room, int i, int j) {
    start_copy(room + i * PITCH + j, source + at, true);
  });
  end_copies();
  await_copies<0>();
  __syncwarp();

  Value x[N];
#pragma unroll
  for (int j = 0; j < N; j++) x[j] = share.own[min(share.member, N - 1) * PITCH + j];
  __syncwarp();
  int place = share.member, exchanged = 0, status = 0;
#pragma unroll
  for (int k = 0; k < N; k++) {
    Claim best = Claim::of(x[k], place * 32 + share.member, k <= place && place < N);
    best.meet_lanes<LANES>();
    const int winner = best.row % 32, from = best.row / 32;
    if (share.member == k) exchanged = from;
    place = share.member == winner ? k : place == k ? from : place;
    const Value pivot = from_lane(x[k], winner, LANES);
    if (!status && !can_divide(pivot)) status = k + 1;
    if (place > k && magnitude(pivot) != 0) x[k] = x[k] * reciprocal(pivot);
#pragma unroll
    for (int j = 0; j < N; j++) {
      if (j <= k) continue;
      const Value y = from_lane(x[j], winner, LANES);
      if (place > k) subtract_product(x[j], x[k], y);
    }
  }
  if (share.member < N && share.entry < job.count) {
#pragma unroll
    for (int j = 0; j < N; j++) share.own[place * PITCH + j] = x[j];
    ((int*)job.firsts[FIELD_PIVOTS])[share.entry * N + share.member] = exchanged;
    if (!share.member) job.report(share.entry, status);
  }
  __syncwarp();
  share.each_element([&](int at, Value* room, int i, int j) { target[at] = room[i * PITCH + j]; });
}
#endif
