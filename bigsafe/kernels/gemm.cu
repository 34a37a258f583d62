// Batched matrix products with any strides, for integers and sizes that cuBLAS does not support.

template <typename T>
struct MatrixBatch {
  T* pointer;
  index_t batch_stride, row_stride, column_stride;

  __device__ T& at(index_t batch, index_t row, index_t column) const {
    return pointer[batch * batch_stride + row * row_stride + column * column_stride];
  }
};

// A block of SIDE x SIDE threads computes one output tile, in steps of TILE_K along k.
constexpr int SIDE = 16, PER_THREAD = 4, TILE = SIDE * PER_THREAD, TILE_K = 16;

template <typename A>
__device__ inline void add_product(A& sum, A a, A b) {
  sum += a * b;
}
__device__ inline void add_product(bool& sum, bool a, bool b) { sum |= a & b; }

// `tiles` has the shape (batch, row tiles, column tiles). A is the accumulator type.
template <typename T, typename A, typename Out>
__global__ void __launch_bounds__(SIDE* SIDE)
    multiply(ShapeDivider<3> tiles, index_t rows, index_t columns, index_t k,
             MatrixBatch<const T> a, MatrixBatch<const T> b, MatrixBatch<Out> c) {
  __shared__ Pack<A, PER_THREAD, false> a_tile[TILE_K][SIDE + 1], b_tile[TILE_K][SIDE + 1];
  const int y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;
  grid_stride_loop(tiles.shape[0] * tiles.shape[1] * tiles.shape[2], [&](index_t task) {
    index_t tile[3];
    tiles.unravel(task, tile);
    const index_t batch = tile[0], first_row = tile[1] * TILE, first_column = tile[2] * TILE;
    A sums[PER_THREAD][PER_THREAD] = {};
    for (index_t start = 0; start < k; start += TILE_K) {
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i) {
        const index_t row = first_row + i * SIDE + y, column = first_column + i * SIDE + x;
        a_tile[x][y].values[i] = row < rows && start + x < k ? (A)a.at(batch, row, start + x) : 0;
        b_tile[y][x].values[i] =
            column < columns && start + y < k ? (A)b.at(batch, start + y, column) : 0;
      }
      __syncthreads();
#pragma unroll
      for (int step = 0; step < TILE_K; ++step) {
        if (step % 4 == 0 && start + step >= k) break;
        const auto a_pack = a_tile[step][y], b_pack = b_tile[step][x];
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i)
#pragma unroll
          for (int j = 0; j < PER_THREAD; ++j)
            add_product(sums[i][j], a_pack.get(i), b_pack.get(j));
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
#pragma unroll
      for (int j = 0; j < PER_THREAD; ++j) {
        const index_t row = first_row + i * SIDE + y, column = first_column + j * SIDE + x;
        if (row < rows && column < columns) c.at(batch, row, column) = Out(sums[i][j]);
      }
  });
}
