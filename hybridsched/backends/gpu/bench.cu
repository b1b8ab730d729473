// Moves the elements of matrices, whatever they mean. ELEMENT is a type of their size.

typedef ELEMENT T;
typedef long long Index;

constexpr int SIDE = 32, ROWS = 8;  // a block has SIDE * ROWS threads

// A tile goes through shared memory, so that both sides are read and written along their rows.
extern "C" __global__ void copy(T* to, Index pitch, const T* source, Index row_step,
                                Index column_step, Index rows, Index columns) {
    __shared__ T tile[SIDE][SIDE + 1];
    const Index across = (columns + SIDE - 1) / SIDE;
    const Index top = blockIdx.x / across * SIDE, left = blockIdx.x % across * SIDE;
    const int x = threadIdx.x % SIDE;
    const bool is_transposed = abs(row_step) < abs(column_step);
    for (int y = threadIdx.x / SIDE; y < SIDE; y += ROWS) {
        const int i = is_transposed ? x : y, j = is_transposed ? y : x;
        if (top + i < rows && left + j < columns)
            tile[i][j] = source[(top + i) * row_step + (left + j) * column_step];
    }
    __syncthreads();
    for (int y = threadIdx.x / SIDE; y < SIDE; y += ROWS)
        if (top + y < rows && left + x < columns) to[(top + y) * pitch + left + x] = tile[y][x];
}

// In place. The result has zeros above its diagonal if `cleared` is 1, and below it if -1.
extern "C" __global__ void transpose(T* a, Index pitch, Index n, Index cleared) {
    __shared__ T own[SIDE][SIDE + 1], other[SIDE][SIDE + 1];
    const Index across = (n + SIDE - 1) / SIDE;
    const Index top = blockIdx.x / across * SIDE, left = blockIdx.x % across * SIDE;
    if (left > top) return;
    const int x = threadIdx.x % SIDE;
    for (int y = threadIdx.x / SIDE; y < SIDE; y += ROWS) {
        if (top + y < n && left + x < n) own[y][x] = a[(top + y) * pitch + left + x];
        if (left + y < n && top + x < n) other[y][x] = a[(left + y) * pitch + top + x];
    }
    __syncthreads();
    auto put = [&](Index row, Index column, const T& value) {
        if (row < n && column < n) a[row * pitch + column] = (column - row) * cleared > 0 ? T{} : value;
    };
    for (int y = threadIdx.x / SIDE; y < SIDE; y += ROWS) {
        put(top + y, left + x, other[x][y]);
        if (left != top) put(left + y, top + x, own[x][y]);
    }
}

// Zeros, on the side that `cleared` names as for `transpose`.
extern "C" __global__ void clear(T* a, Index pitch, Index n, Index cleared) {
    const Index row = blockIdx.x, stop = cleared > 0 ? n : row;
    for (Index column = (cleared > 0 ? row + 1 : 0) + threadIdx.x; column < stop; column += blockDim.x)
        a[row * pitch + column] = T{};
}

// `rows` numbers those of `to` if it `scatters`, and else those of `source`.
extern "C" __global__ void move_rows(T* to, Index to_pitch, const T* source, Index source_pitch,
                                     const Index* rows, Index count, Index columns, Index scatters) {
    const Index step = (Index)gridDim.x * blockDim.x;
    for (Index at = (Index)blockIdx.x * blockDim.x + threadIdx.x; at < count * columns; at += step) {
        const Index i = at / columns, j = at - i * columns, row = rows[i];
        to[(scatters ? row : i) * to_pitch + j] = source[(scatters ? i : row) * source_pitch + j];
    }
}
