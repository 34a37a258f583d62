// Kernels in typical styles. narrow_* kernels index in 32 bits; wide_* kernels are correct at any size.
#define KERNEL extern "C" __global__ void
#define THREAD_INDEX (blockIdx.x * blockDim.x + threadIdx.x)
#define WIDE_THREAD_INDEX ((size_t)blockIdx.x * blockDim.x + threadIdx.x)
#define WIDE_THREAD_COUNT ((size_t)blockDim.x * gridDim.x)

KERNEL narrow_grid_stride(char* x, int n) {
  int i = THREAD_INDEX;
  while (i < n) {
    x[i] += 1;
    i += blockDim.x * gridDim.x;
  }
}

KERNEL wide_grid_stride(char* x, size_t n) {
  for (size_t i = WIDE_THREAD_INDEX; i < n; i += WIDE_THREAD_COUNT) x[i] += 1;
}

KERNEL narrow_signed(char* x, long long n) {
  int i = THREAD_INDEX;
  if (i < n) x[i] += 1;
}

KERNEL narrow_unsigned(char* x, size_t n) {
  size_t i = THREAD_INDEX;  // The product is computed in 32 bits before it is widened.
  if (i < n) x[i] += 1;
}

KERNEL narrow_size(char* x, int n) {
  for (long long i = WIDE_THREAD_INDEX; i < n; i += WIDE_THREAD_COUNT) x[i] += 1;
}

KERNEL narrow_cast(char* x, size_t n) {
  size_t i = WIDE_THREAD_INDEX;
  if (i < n) x[(int)i] += 1;
}

KERNEL narrow_bytes(float* x, size_t n) {
  unsigned i = THREAD_INDEX;
  if (i < n) *(float*)((char*)x + i * 4) += 1;
}

KERNEL narrow_rows(char* x, const int* table, int rows, int columns) {
  int row = blockIdx.x;
  for (int c = threadIdx.x; c < columns; c += blockDim.x) x[row * columns + c] += 1;
}

KERNEL narrow_gather(char* x, const int* table, int rows, int columns) {
  int row = table[blockIdx.x];
  for (int c = threadIdx.x; c < columns; c += blockDim.x) x[row * columns + c] += 1;
}

KERNEL narrow_column_loop(char* x, const int* table, int rows, int columns) {
  if (blockIdx.x == 0)
    for (int row = 0; row < rows; row++) x[row * columns + threadIdx.x] += 1;
}

KERNEL wide_rows(char* x, const int* table, int rows, int columns) {
  int row = THREAD_INDEX;
  if (row < rows)
    for (int c = 0; c < columns; c++) x[(size_t)row * columns + c] += 1;
}

KERNEL wide_inclusive(char* x, const int* table, int rows, int columns) {
  char* row = x + (size_t)blockIdx.x * columns;
  for (int c = 0; c <= columns; c++) row[c] = table[c] - c;
}

KERNEL wide_countdown(char* x, const int* table, int rows, int columns) {
  char* row = x + (size_t)blockIdx.x * columns;
  for (unsigned c = columns; c-- > 0;) row[c] += row[c / 2];
}

KERNEL wide_gather(char* x, const int* table, int rows, int columns) {
  size_t row = table[blockIdx.x];
  for (int c = threadIdx.x; c < columns; c += blockDim.x) x[row * columns + c] += 1;
}

KERNEL wide_ragged(char* x, const int* table, int rows, int columns) {
  int length = table[blockIdx.x], sum = 0;
  for (int c = 0; c < length; c++) sum += x[(size_t)blockIdx.x * columns + c];
  x[(size_t)blockIdx.x * columns] = sum;
}

KERNEL wide_paged(char* x, const int* table, int rows, int columns) {
  int length = table[blockIdx.x], pages = (length + 15) / 16, sum = 0;
  for (int token = threadIdx.x; token < pages * 16; token += blockDim.x)
    if (token < length) sum += x[(long long)table[token / 16] * columns + token % 16 * 64];
  x[(size_t)blockIdx.x * columns] = sum;
}

KERNEL wide_divided(char* x, const int* table, int rows, int columns) {
  for (size_t i = WIDE_THREAD_INDEX; i < (size_t)rows * columns; i += WIDE_THREAD_COUNT) {
    int row = i / columns, column = i % columns;
    x[i] = table[row] + table[column % 7] + x[(size_t)(row % 3) * columns + column];
  }
}

KERNEL wide_shared(char* x, const int* table, int rows, int columns) {
  __shared__ int sums[256];
  sums[threadIdx.x] = x[(size_t)blockIdx.x * columns + threadIdx.x];
  for (int half = blockDim.x / 2; half > 0; half >>= 1) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  x[(size_t)blockIdx.x * columns] = __shfl_down_sync(~0u, sums[0], 1);
}

KERNEL wide_by_branch(char* x, const int* table, int rows, int columns) {
  int row = blockIdx.x, column = threadIdx.x;
  if ((long long)rows * columns < 0x7fffffff) atomicAdd((int*)(x + row * columns), column);
  else x[(size_t)row * columns + column] += 1;
}

KERNEL wide_hash(char* x, size_t n) {
  size_t i = WIDE_THREAD_INDEX;
  unsigned h = (unsigned)i * 2654435761u;
  h ^= h >> 15;
  if (i < n && h % 10 < 3) x[i] = x[h % 1000];
}

KERNEL wide_math(float* x, size_t n) {
  for (size_t i = WIDE_THREAD_INDEX; i < n; i += WIDE_THREAD_COUNT) {
    float v = x[i];
    x[i] = sinf(v) + powf(v, 1.5f) + (float)log((double)i) + (float)cos((double)v) + fmodf(v, 3);
  }
}

KERNEL seeded(char* x, unsigned seed, unsigned n) {
  unsigned i = THREAD_INDEX;
  if ((seed ^ i) < 1000 || i % 2) x[(seed + i * 31) % n] = 1;
}

template <typename Index>
__global__ void fill(char* x, Index n) {
  for (Index i = WIDE_THREAD_INDEX; i < n; i += WIDE_THREAD_COUNT) x[i] = 1;
}

KERNEL narrow_through_shared(char* x, const int* table, int rows, int columns) {
  __shared__ int start;
  if (threadIdx.x == 0) start = blockIdx.x * columns;
  __syncthreads();
  (x + start)[threadIdx.x] += 1;
}

KERNEL narrow_through_local(char* x, const int* table, int rows, int columns) {
  int offsets[8];
  for (int k = 0; k < 8; k++) offsets[k] = blockIdx.x * columns + k;
  x[offsets[table[blockIdx.x] & 7]] += 1;
}

KERNEL narrow_through_shuffle(char* x, const int* table, int rows, int columns) {
  int start = table[blockIdx.x] * columns;
  (x + __shfl_sync(~0u, start, 0))[threadIdx.x] += 1;
}

KERNEL wide_through_shared(char* x, const int* table, int rows, int columns) {
  __shared__ int slots[256];
  slots[threadIdx.x] = table[blockIdx.x] * 16 + threadIdx.x % 16;
  __syncthreads();
  for (int k = 0; k < 256; k++) x[(size_t)slots[k] * columns + threadIdx.x] += 1;
}

KERNEL wide_crop(char* x, const int* table, int rows, int columns) {
  int column = table[blockIdx.x] + threadIdx.x;
  x[(size_t)blockIdx.x * columns + column] += 1;
}

KERNEL wide_segment(char* x, const int* table, int rows, int columns) {
  int rank = table[threadIdx.x] + table[threadIdx.x + 1];
  x[((const long long*)table)[blockIdx.x] + rank] += 1;
}

KERNEL narrow_segment(char* x, const int* table, int rows, int columns) {
  int i = table[blockIdx.x] + threadIdx.x;
  x[i] += 1;
}

KERNEL search_by_sum(const char* x, int* ends) {
  int low = ends[0], high = ends[1];
  while (low < high) {
    int middle = (low + high) / 2;
    if (x[middle] < 1) low = middle + 1;
    else high = middle;
  }
  ends[0] = low;
}

KERNEL search_by_difference(const char* x, int* result, int n) {
  int low = 0, high = n;
  while (low < high) {
    int middle = low + (high - low) / 2;
    if (x[middle] < 1) low = middle + 1;
    else high = middle;
  }
  *result = low;
}
