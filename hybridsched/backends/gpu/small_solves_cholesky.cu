// Cholesky factors of any size, a block for each matrix, in panels of WIDTH columns from the left.
// A warp takes 32 rows of the panel: it subtracts the products of the finished columns, and then
// each lane solves for one row. The upper factor is the transpose of the transpose's lower one.

const int PITCH = WIDTH + 1, COLUMN_GROUPS = WIDTH / 8;

struct Factor {
  Value* corner;
  int n, down, across;

  __device__ Value* row(int i) const { return corner + min(i, n - 1) * down; }
};

// A lane's turn at a tile, with neighbouring lanes along whichever way is contiguous.
template <class Visit>
__device__ inline void each_in_tile(bool is_by_rows, Visit visit) {
  const int lane = threadIdx.x % 32;
#pragma unroll 8
  for (int turn = 0; turn < WIDTH; turn++)
    visit(is_by_rows ? turn * (32 / WIDTH) + lane / WIDTH : lane, is_by_rows ? lane % WIDTH : turn);
}

// A lane has the sums of rows `group + 8 r` and columns `8 c + 2 member`, and the next of each.
__device__ inline void subtract_finished(Value* tile, const Factor& l, int top, int left) {
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const Value* rows[4];
#pragma unroll
  for (int r = 0; r < 4; r++) rows[r] = l.row(top + group + 8 * r);
#if TENSOR_CORES
  const Value* columns[COLUMN_GROUPS];
#pragma unroll
  for (int c = 0; c < COLUMN_GROUPS; c++) columns[c] = l.row(left + group + 8 * c);
  double sums[2][2][COLUMN_GROUPS][4] = {};
  const int STEPS_AT_ONCE = UNROLLED;
#pragma unroll STEPS_AT_ONCE
  for (int k = member; k < left; k += 8) {
    double a[2][2][4], b[3][COLUMN_GROUPS][2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int along = (k + 4 * half) * l.across;
#pragma unroll
      for (int r = 0; r < 4; r++) {
        const Value x = load_global(rows[r] + along);
        a[0][r / 2][2 * half + r % 2] = real_part(x);
        a[1][r / 2][2 * half + r % 2] = imaginary_part(x);
      }
#pragma unroll
      for (int c = 0; c < COLUMN_GROUPS; c++) {
        const Value y = load_global(columns[c] + along);
        b[0][c][half] = real_part(y);
        b[1][c][half] = imaginary_part(y), b[2][c][half] = -imaginary_part(y);
      }
    }
#pragma unroll
    for (int m = 0; m < 2; m++)
#pragma unroll
      for (int c = 0; c < COLUMN_GROUPS; c++) {
        mma(sums[0][m][c], a[0][m], b[0][c]);
        if (!IS_COMPLEX) continue;
        mma(sums[1][m][c], a[1][m], b[0][c]);
        mma(sums[0][m][c], a[1][m], b[1][c]);
        mma(sums[1][m][c], a[0][m], b[2][c]);
      }
  }
  const auto sum = [&](int r, int c) {
    const int at = r % 2 * 2 + c % 2;
    return value_of(-sums[0][r / 2][c / 2][at], -sums[1][r / 2][c / 2][at]);
  };
#else
  Value sums[4][2 * COLUMN_GROUPS] = {};
  for (int k = 0; k < left; k++)
#pragma unroll
    for (int c = 0; c < 2 * COLUMN_GROUPS; c++) {
      const Value y = conjugate(l.row(left + c / 2 * 8 + 2 * member + c % 2)[k * l.across]);
#pragma unroll
      for (int r = 0; r < 4; r++) subtract_product(sums[r][c], rows[r][k * l.across], y);
    }
  const auto sum = [&](int r, int c) { return sums[r][c]; };
#endif
  await_copies<0>();
  __syncwarp();
#pragma unroll
  for (int r = 0; r < 4; r++)
#pragma unroll
    for (int c = 0; c < 2 * COLUMN_GROUPS; c++) {
      Value& x = tile[(group + 8 * r) * PITCH + c / 2 * 8 + 2 * member + c % 2];
      const Value y = sum(r, c);
      x = value_of(real_part(x) + real_part(y), imaginary_part(x) + imaginary_part(y));
    }
  __syncwarp();
}

// `head` has the conjugates of the panel's top square by columns, with reciprocals on its diagonal.
// The first tile makes it, and returns the number of a bad pivot within the panel.
template <bool IS_FIRST>
__device__ inline int solve_rows(Value* tile, Value* head, int columns) {
  const int lane = threadIdx.x % 32;
  Value x[WIDTH];
#pragma unroll
  for (int j = 0; j < WIDTH; j++) x[j] = tile[lane * PITCH + j];
  int status = 0;
#pragma unroll
  for (int k = 0; k < WIDTH; k++) {
    if (IS_FIRST) {
      if (k >= columns) break;
      const Real pivot = from_lane(real_part(x[k]), k, 32);
      if (!status && !is_positive(pivot)) status = k + 1;
      const Root root(pivot);
      x[k] = lane == k ? value_of(root.value) : x[k] * root.inverse;
      if (lane < WIDTH)
        head[k * WIDTH + lane] = lane == k ? value_of(root.inverse) : conjugate(x[k]);
      __syncwarp();
    } else {
      x[k] = x[k] * real_part(head[k * WIDTH + k]);
    }
    tile[lane * PITCH + k] = x[k];
#pragma unroll
    for (int j = 0; j < WIDTH; j++)
      if (j > k) subtract_product(x[j], x[k], head[k * WIDTH + j]);
  }
  __syncwarp();
  return status;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS) cholesky(const Job job) {
  __shared__ int status;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int n = (int)job.field(FIELD_ORDER, blockIdx.x);
  const bool is_lower = job.flags & FLAG_LOWER;
  const Strided a = job.matrix(FIELD_A, blockIdx.x).transposed(!is_lower);
  Value* corner = (Value*)job.field(FIELD_FACTOR, blockIdx.x);
  const Factor l = {corner, n, is_lower ? n : 1, is_lower ? 1 : n};
  Value *head = shared_values(), *tile = head + WIDTH * WIDTH + warp * 32 * PITCH;
  for (int p = warp; p < n; p += warps)
    for (int q = lane + (is_lower ? p + 1 : 0); q < (is_lower ? n : p); q += 32)
      corner[p * n + q] = value_of(0);

  for (int left = 0; left < n; left += WIDTH) {
    for (int round = left; round < n; round += 32 * warps) {
      const int top = round + 32 * warp;
      const auto is_inside = [&](int i, int j) { return left + j <= top + i && top + i < n; };
      if (top < n) {
        each_in_tile(llabs(a.across) <= llabs(a.down), [&](int i, int j) {
          const bool is_read = is_inside(i, j);
          start_copy(tile + i * PITCH + j, is_read ? a.at(top + i, left + j) : a.at(0, 0), is_read);
        });
        end_copies();
        subtract_finished(tile, l, top, left);
      }
      if (round == left) {
        if (!warp) {
          const int bad = solve_rows<true>(tile, head, n - left);
          if (!lane) status = bad ? left + bad : 0;
        }
        __syncthreads();
        if (status) {
          for (int at = threadIdx.x; at < n * n; at += blockDim.x) corner[at] = spoilt();
          if (!threadIdx.x) job.report(blockIdx.x, status);
          return;
        }
      }
      if (top < n) {
        if (top > left) solve_rows<false>(tile, head, WIDTH);
        each_in_tile(is_lower, [&](int i, int j) {
          if (is_inside(i, j)) l.row(top + i)[(left + j) * l.across] = tile[i * PITCH + j];
        });
        __syncwarp();
      }
    }
    __syncthreads();
  }
  if (!threadIdx.x) job.report(blockIdx.x, 0);
}
