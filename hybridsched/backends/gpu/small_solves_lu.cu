// LU with partial pivoting, a block for each matrix and at least a thread for each row. Within a
// panel of WIDTH columns a thread keeps a row in registers; then it updates one column of the rest.

extern "C" __global__ void __launch_bounds__(LARGEST) lu(const Job job) {
  __shared__ Claim claims[LARGEST / 32];
  __shared__ Value chosen[WIDTH];
  __shared__ int exchanges[WIDTH];
  const int own = threadIdx.x, warps = blockDim.x / 32, n = (int)job.field(FIELD_ORDER, blockIdx.x);
  const Strided a = job.matrix(FIELD_A, blockIdx.x);
  Value *f = (Value*)job.field(FIELD_FACTOR, blockIdx.x), *panel = shared_values();
  int* pivots = (int*)job.field(FIELD_PIVOTS, blockIdx.x);
  if (own < n)
#pragma unroll 8
    for (int i = 0; i < n; i++) f[i * n + own] = load_global(a.at(i, own));
  __syncthreads();

  int status = 0;
  for (int left = 0; left < n; left += WIDTH) {
    const int width = min(WIDTH, n - left);
    const bool has_row = left <= own && own < n;
    Value x[WIDTH];
#pragma unroll
    for (int j = 0; j < WIDTH; j++)
      x[j] = has_row && j < width ? f[own * n + left + j] : value_of(0);
    int place = own;
#pragma unroll
    for (int k = 0; k < WIDTH; k++) {
      if (k >= width) break;
      Claim best = Claim::of(x[k], place, has_row && place >= left + k);
      best.meet_lanes<32>();
      if (own % 32 == 0) claims[own / 32] = best;
      __syncthreads();
      for (int warp = 0; warp < warps; warp++) best.meet(claims[warp]);
      place = place == best.row ? left + k : place == left + k ? best.row : place;
      if (place == left + k) {
        pivots[place] = exchanges[k] = best.row;
#pragma unroll
        for (int j = 0; j < WIDTH; j++)
          if (j >= k) chosen[j] = x[j];
      }
      __syncthreads();
      if (!status && !can_divide(chosen[k])) status = left + k + 1;
      if (place <= left + k) continue;
      if (magnitude(chosen[k]) != 0) x[k] = x[k] * reciprocal(chosen[k]);
#pragma unroll
      for (int j = 0; j < WIDTH; j++)
        if (j > k) subtract_product(x[j], x[k], chosen[j]);
    }
    if (has_row)
#pragma unroll
      for (int j = 0; j < WIDTH; j++) {
        panel[place * WIDTH + j] = x[j];
        if (j < width) f[place * n + left + j] = x[j];
      }
    __syncthreads();

    Value* column = f + own;
    if (own < left || (left + WIDTH <= own && own < n))
      for (int k = 0; k < width; k++) {
        const Value upper = column[(left + k) * n], lower = column[exchanges[k] * n];
        column[exchanges[k] * n] = upper, column[(left + k) * n] = lower;
      }
    if (left + WIDTH <= own && own < n) {
#pragma unroll
      for (int k = 0; k < WIDTH; k++) x[k] = column[(left + k) * n];
#pragma unroll
      for (int k = 0; k < WIDTH; k++) {
#pragma unroll
        for (int j = 0; j < WIDTH; j++)
          if (j < k) subtract_product(x[k], panel[(left + k) * WIDTH + j], x[j]);
        column[(left + k) * n] = x[k];
      }
      const int HEIGHT = 8;  // rows whose loads are in flight together
      for (int top = left + WIDTH; top < n; top += HEIGHT) {
        Value sums[HEIGHT];
#pragma unroll
        for (int i = 0; i < HEIGHT; i++) sums[i] = column[min(top + i, n - 1) * n];
#pragma unroll
        for (int i = 0; i < HEIGHT; i++) {
          if (top + i >= n) break;
#pragma unroll
          for (int j = 0; j < WIDTH; j++)
            subtract_product(sums[i], panel[(top + i) * WIDTH + j], x[j]);
          column[(top + i) * n] = sums[i];
        }
      }
    }
    __syncthreads();
  }
  if (!own) job.report(blockIdx.x, status);
}
