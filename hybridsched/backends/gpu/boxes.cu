// The copies to and from the workspace of the Jacobi kernel, which follows this text.
// The layout and the constants are those of model/blocks/rows.py; PARTS is 1 or 2.

typedef long long i64;

constexpr int WARP = 32;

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
  for (int step = WARP / 2; step; step /= 2) weight += __shfl_xor_sync(0xffffffffu, weight, step);
  if (threadIdx.x % WARP == 0 && weight != 0) atomicAdd(work + x.box[MATRIX], weight);
}

extern "C" __global__ void scatter(const double* work, const i64* table, const i64* boxes,
                                   const i64* order, const double* factors, const double* scales,
                                   double* __restrict__ tensor, double* __restrict__ adjoint,
                                   int shares) {
  const Box x(boxes, table, shares);
  for (unsigned at = x.first; at < x.elements; at += x.stride) {
    const unsigned i = at / x.length, j = at % x.length;
    const i64 listed = x.box[FIRST] + i;
    for (int part = 0; part < PARTS; ++part) {
      const double value = factors[listed] * work[x.in_work(order[listed], j, part)];
      tensor[x.in_tensor(i, j) + part] = value;
      adjoint[x.in_tensor(i, j) + part] = (1 - 2 * part) * scales[x.box[MATRIX]] * value;
    }
  }
}
