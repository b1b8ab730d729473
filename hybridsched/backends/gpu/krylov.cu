// One pass of Gram-Schmidt over a vector, against `count` rows of its length that lie end to end.
// A pass leaves each thread block's overlaps and squared norm, and the next one adds them up in a
// fixed order, so that no pass waits for the host and a run repeats to the bit.

typedef long long i64;

constexpr int WARP = 32;

__device__ inline double2 element(const REAL* x, i64 i) {
  return make_double2(x[PARTS * i], PARTS == 2 ? x[PARTS * i + PARTS - 1] : 0);
}

__device__ inline double2 warp_sum(double2 x) {
  for (int step = WARP / 2; step; step /= 2) {
    x.x += __shfl_xor_sync(0xffffffffu, x.x, step);
    x.y += __shfl_xor_sync(0xffffffffu, x.y, step);
  }
  return x;
}

// Sums are [count + 1][sources], with the squared norm last. With `before`, `out` becomes the
// vector less those multiples of the rows. The result's sums go to `after`; or, with `report`, it
// is normalised, and its norm goes there. A first pass puts the last row's overlap behind that.
extern "C" __global__ void __launch_bounds__(THREADS)
project(const REAL* rows, i64 length, int count, const REAL* vector, REAL* out,
        const double2* before, int sources, double2* after, double* report) {
  __shared__ double2 sums[MOST_ROWS + 1], partials[THREADS / WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const i64 first = i64(blockIdx.x) * THREADS + threadIdx.x, stride = i64(gridDim.x) * THREADS;
  if (before) {
    for (int k = warp; k <= count; k += THREADS / WARP) {
      double2 sum = make_double2(0, 0);
      for (int j = lane; j < sources; j += WARP)
        sum.x += before[k * sources + j].x, sum.y += before[k * sources + j].y;
      sum = warp_sum(sum);
      if (lane == 0) sums[k] = sum;
    }
    __syncthreads();
    double scale = 1;
    if (report && !after) {
      double weight = sums[count].x;
      for (int k = 0; k < count; ++k) weight -= sums[k].x * sums[k].x + sums[k].y * sums[k].y;
      scale = weight > 0 ? rsqrt(weight) : 0;
      if (first == 0) report[0] = weight < 0 ? 0 : sqrt(weight);
    } else if (report && first == 0) {
      report[1] = count ? sums[count - 1].x : 0;
    }
    for (i64 i = first; i < length; i += stride) {
      double2 x = vector ? element(vector, i) : make_double2(0, 0);
#pragma unroll 4
      for (int k = 0; k < count; ++k) {
        const double2 c = sums[k], row = element(rows, k * length + i);
        x.x -= c.x * row.x - c.y * row.y, x.y -= c.x * row.y + c.y * row.x;
      }
      out[PARTS * i] = scale * x.x;
      if (PARTS == 2) out[PARTS * i + PARTS - 1] = scale * x.y;
    }
    vector = out;
  }
  for (int k = 0; after && k <= count; ++k) {
    const REAL* row = k < count ? rows + PARTS * k * length : vector;
    double2 sum = make_double2(0, 0);
#pragma unroll 4
    for (i64 i = first; i < length; i += stride) {
      const double2 a = element(row, i), b = element(vector, i);
      sum.x += a.x * b.x + a.y * b.y, sum.y += a.x * b.y - a.y * b.x;
    }
    sum = warp_sum(sum);
    if (lane == 0) partials[warp] = sum;
    __syncthreads();
    if (warp == 0) {
      sum = warp_sum(lane < THREADS / WARP ? partials[lane] : make_double2(0, 0));
      if (lane == 0) after[k * gridDim.x + blockIdx.x] = sum;
    }
    __syncthreads();
  }
}
