// A tile of the covariance of slopes. A block sums the layers for SIDE by SIDE pairs of points, and
// takes their differences both ways. The points are geometry.py's, and the table turbulence.py's.

const int THREADS = 256, ROWS = SIDE / (THREADS / 32), COLUMNS = SIDE / 32;
const int INTERVALS = (MOST_POWER - LEAST_POWER + 1) << BITS;

struct Point {
  double x, y, towards_x, towards_y, nearness, gain, noise, slope;
};

struct Slope {
  double gain;
  int number;
};

// The table has a row for each pair of terms, so that a warp's intervals share cache lines.
__device__ inline double decorrelation(const double2* __restrict__ table, double square) {
  const double least = __longlong_as_double((1023ll + LEAST_POWER) << 52);
  const double most = __longlong_as_double((1023ll + MOST_POWER) << 52);
  const long long bits = __double_as_longlong(fmin(fmax(square, least), most));
  const long long rest = bits & ((1ll << (52 - BITS)) - 1);
  const double within = __longlong_as_double(rest << BITS | 1023ll << 52) - 1.5;
  table += (int)(bits >> (52 - BITS)) - ((1023 + LEAST_POWER) << BITS);
  double value = 0;
#pragma unroll
  for (int pair = TERMS / 2 - 1; pair >= 0; pair--) {
    const double2 terms = table[pair * INTERVALS];
    value = (value * within + terms.y) * within + terms.x;
  }
  return value;
}

// `rows` and `columns` start at the tile's first points, and so many slopes start within them.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    covariance(const Point* __restrict__ rows, const Point* __restrict__ columns, int height,
               int width, const double2* __restrict__ layers, int layer_count, double outer_scale,
               const double2* __restrict__ table, int has_noise, int is_symmetric, double* out,
               long long down, long long across) {
  if (is_symmetric && blockIdx.x > blockIdx.y) return;
  __shared__ double2 places[2][2 * SIDE];
  __shared__ Slope slopes[2 * SIDE];
  __shared__ double sums[SIDE][SIDE + 1];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int top = blockIdx.y * (SIDE - 1), left = blockIdx.x * (SIDE - 1);
  const int own = threadIdx.x % SIDE;
  const Point* point =
      threadIdx.x < SIDE ? rows + min(top + own, height) : columns + min(left + own, width);
  if (threadIdx.x < 2 * SIDE) slopes[threadIdx.x] = {point->gain, (int)point->slope};

  double sum[ROWS][COLUMNS] = {};
  for (int number = 0; number < layer_count; number++) {
    const double2 layer = layers[number];  // its height and its weight
    double2* place = places[number % 2];
    if (threadIdx.x < 2 * SIDE) {
      const double shrinking = fmax(1 - layer.x * point->nearness, 0.0);
      place[threadIdx.x] = {(point->x * shrinking + layer.x * point->towards_x) / outer_scale,
                            (point->y * shrinking + layer.x * point->towards_y) / outer_scale};
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < ROWS; r++)
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) {
        const double2 p = place[warp * ROWS + r], q = place[SIDE + 32 * c + lane];
        const double dx = p.x - q.x, dy = p.y - q.y;
        sum[r][c] += layer.y * decorrelation(table, dx * dx + dy * dy);
      }
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++)
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) sums[warp * ROWS + r][32 * c + lane] = sum[r][c];
  __syncthreads();

  // A block below the diagonal also writes its mirror image, with its lanes along that one's rows.
  const int first_row = (int)rows->slope, first_column = (int)columns->slope;
  const int turns = is_symmetric && blockIdx.x < blockIdx.y ? 2 : 1;
  for (int is_mirror = 0; is_mirror < turns; is_mirror++)
    for (int at = threadIdx.x; at < SIDE * SIDE; at += THREADS) {
      const int i = is_mirror ? at % SIDE : at / SIDE, j = is_mirror ? at / SIDE : at % SIDE;
      if (i >= min(SIDE - 1, height - top) || j >= min(SIDE - 1, width - left)) continue;
      const Slope p = slopes[i], q = slopes[SIDE + j];
      if (p.number < 0 || q.number < 0) continue;
      const double mixed = (sums[i][j + 1] + sums[i + 1][j]) - (sums[i][j] + sums[i + 1][j + 1]);
      const double noise = has_noise && p.number == q.number ? rows[top + i].noise : 0;
      const long long row = p.number - first_row, column = q.number - first_column;
      out[is_mirror ? column * down + row * across : row * down + column * across] =
          mixed * (p.gain * q.gain) + noise;
    }
}
