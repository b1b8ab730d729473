// Solves with triangles. LANES lanes take COLUMNS right-hand sides of one matrix, which lie in
// shared memory, and go through them LANES rows at a time. With fewer than 32 lanes, all matrices
// have one size.

struct Triangle {
  Strided matrix;
  bool is_lower, is_conjugated, is_unit;

  __device__ Value operator()(int i, int j) const {
    const Value x = load_global(matrix.at(i, j));
    return is_conjugated ? conjugate(x) : x;
  }
  __device__ Triangle transposed(bool is_wanted, bool conjugates) const {
    return {matrix.transposed(is_wanted), is_lower != is_wanted, conjugates, is_unit};
  }
};

// Returns the first of this lane's rows whose diagonal cannot divide, or n.
__device__ inline int sweep(const Triangle t, Value* x, int n) {
  const int member = threadIdx.x % LANES;
  const auto nth = [&](int k) { return t.is_lower ? k : n - 1 - k; };
  int bad = n;
  for (int done = 0; done < n; done += LANES) {
    const int i = nth(min(done + member, n - 1));
    const Value diagonal = t.is_unit ? value_of(1) : t(i, i), inverse = reciprocal(diagonal);
    if (!can_divide(diagonal)) bad = min(bad, i);
    Value sums[COLUMNS], near[LANES];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)  // spare lanes must not read what the last row's lane writes
      sums[c] = done + member < n ? x[i * COLUMNS + c] : value_of(0);
#pragma unroll 8
    for (int k = 0; k < done; k++) {
      const Value factor = t(i, nth(k));
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) subtract_product(sums[c], factor, x[nth(k) * COLUMNS + c]);
    }
#pragma unroll
    for (int k = 0; k < LANES; k++)
      near[k] = k < member && done + member < n ? t(i, nth(done + k)) : value_of(0);
#pragma unroll
    for (int k = 0; k < LANES - 1; k++) {
      if (done + k + 1 >= n) break;
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) {
        const Value solved = from_lane(sums[c] * inverse, k, LANES);
        if (k < member) subtract_product(sums[c], near[k], solved);
      }
    }
    if (done + member < n)
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) x[i * COLUMNS + c] = sums[c] * inverse;
    __syncwarp();
  }
  return bad;
}

// The row that the exchanges bring to place i.
__device__ inline int origin(const int* pivots, int n, int i) {
#pragma unroll 4
  for (int k = n - 1; k >= 0; k--) {
    const int other = pivots[k];
    i = i == k ? other : i == other ? k : i;
  }
  return i;
}

extern "C" __global__ void __launch_bounds__(128) substitute(const Job job) {
  const int member = threadIdx.x % LANES, team = threadIdx.x / LANES;
  const i64 chunks = max((job.widest + COLUMNS - 1) / COLUMNS, (i64)1);
  const i64 task = (i64)blockIdx.x * (blockDim.x / LANES) + team;
  const bool is_live = task < job.count * chunks;  // the others repeat the last entry, for shuffles
  const i64 entry = !is_live ? job.count - 1 : chunks == 1 ? task : task / chunks;
  const i64 left = is_live ? (task - entry * chunks) * COLUMNS : 0;
  const i64 columns = job.field(FIELD_COLUMNS, entry);
  if (LANES == 32 && (!is_live || (left && left >= columns))) return;

  const int n = (int)job.field(FIELD_ORDER, entry), flags = (int)job.flags;
  const bool is_transposed = flags & FLAG_TRANSPOSED, conjugates = flags & FLAG_CONJUGATED;
  const i64 bytes = sizeof(Value);
  const Strided own = {(const char*)job.field(FIELD_FACTOR, entry), n * bytes, bytes};
  const Strided a = flags & FLAG_FACTORISES ? own : job.matrix(FIELD_A, entry);
  Strided b = job.matrix(FIELD_B, entry);
  b.corner += left * b.across;
  const int* pivots = (const int*)job.field(FIELD_PIVOTS, entry);
  Value* x = shared_values() + team * job.longest * COLUMNS;
  for (int i = member; i < n; i += LANES) {
    const int from = flags & FLAG_LU && !is_transposed ? origin(pivots, n, i) : i;
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
      x[i * COLUMNS + c] = left + c < columns ? *b.at(from, c) : value_of(0);
  }
  __syncwarp();

  const bool is_lower = flags & FLAG_LOWER;
  const int sweeps = flags & (FLAG_LU | FLAG_CHOLESKY) ? 2 : 1;
  int bad = n;
#pragma unroll 1
  for (int turn = 0; turn < sweeps; turn++) {
    Triangle t = {a, is_lower, false, (flags & FLAG_UNIT) != 0};
    if (flags & FLAG_LU) t.is_lower = t.is_unit = turn == is_transposed;
    const bool is_adjoint = turn == is_lower;
    t = flags & FLAG_CHOLESKY ? t.transposed(is_adjoint, is_adjoint)
                              : t.transposed(is_transposed, conjugates);
    bad = min(bad, sweep(t, x, n));
  }
#pragma unroll
  for (int gap = LANES / 2; gap; gap /= 2) bad = min(bad, __shfl_xor_sync(WHOLE_WARP, bad, gap));
  if (!is_live) return;

  Value* solution = (Value*)job.field(FIELD_SOLUTION, entry) + left;
  for (int i = member; i < n; i += LANES) {
    const int to = flags & FLAG_LU && is_transposed ? origin(pivots, n, i) : i;
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
      if (left + c < columns) solution[to * columns + c] = bad < n ? spoilt() : x[i * COLUMNS + c];
  }
  if (!member && !left && !(flags & FLAG_FACTORISES)) job.report(entry, bad < n ? bad + 1 : 0);
}
