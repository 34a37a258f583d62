// Softmax and the norms over contiguous rows. A thread group loads a row once, into registers.

// THREADS consecutive threads of each of BLOCKS blocks share a row. Each caches CACHED packs of N
// values or, if CACHED is 0, reloads them on each pass. UNALIGNED rows may start inside a pack.
template <typename Element, int N_, int THREADS_, int BLOCKS_, int CACHED_, bool UNALIGNED_>
struct Layout {
  typedef Element T;
  static constexpr int N = N_, THREADS = THREADS_, BLOCKS = BLOCKS_, CACHED = CACHED_;
  static constexpr bool UNALIGNED = UNALIGNED_;
  static constexpr int BLOCK = THREADS > 128 ? THREADS : 128;
};

template <bool CONDITION, typename Then, typename Else>
struct Conditional {
  typedef Then type;
};
template <typename Then, typename Else>
struct Conditional<false, Then, Else> {
  typedef Else type;
};

template <typename L>
struct ThreadGroup {
  static constexpr int WARPS = L::THREADS / 32, GROUP_WARPS = WARPS * L::BLOCKS;
  // The slots are double-buffered, so that a reduction needs only one barrier.
  int phase = 0;

  __device__ ThreadGroup() {
    if constexpr (L::BLOCKS > 1) sync();  // Shared memory is valid once its block has started.
  }

  __device__ static void sync() {
    if constexpr (L::BLOCKS > 1)
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    else __syncthreads();
  }

  template <int LANES, typename A, typename Combine>
  __device__ static A warp_reduce(A value, Combine combine) {
#pragma unroll
    for (int step = (LANES < 32 ? LANES : 32) / 2; step; step /= 2)
      value = combine(value, __shfl_xor_sync(0xffffffffu, value, step));
    return value;
  }

  template <typename A, typename Combine>
  __device__ A reduce(A value, Combine combine) {
    value = warp_reduce<L::THREADS>(value, combine);
    if constexpr (GROUP_WARPS > 1) {
      __shared__ A slots[2][L::BLOCK / 32 * L::BLOCKS];
      const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
      A* group_slots = slots[phase ^= 1] + warp / WARPS * GROUP_WARPS;
      if (lane < L::BLOCKS) {
        A* slot = group_slots + blockIdx.x % L::BLOCKS * WARPS + warp % WARPS;
        if constexpr (L::BLOCKS > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(slot) : "r"(lane));
        *slot = value;
      }
      sync();
      value = group_slots[lane % GROUP_WARPS];
#pragma unroll
      for (int peer = 32; peer < GROUP_WARPS; peer += 32)
        value = combine(value, group_slots[peer + lane]);
      value = warp_reduce<GROUP_WARPS>(value, combine);
    }
    return value;
  }
};

// One thread's part of a row. Its packs are aligned, and hold `padding` outside the row.
template <typename L>
struct RowFragment {
  typedef typename L::T T;
  typedef OpMath<T> A;
  typedef Pack<T, L::N> P;
  typedef typename Conditional<L::CACHED != 0, int, index_t>::type Column;
  // An uncached row is so long that a float accumulator would absorb its terms.
  typedef typename Conditional<L::CACHED != 0, A, double>::type Sum;
  static constexpr int N = L::N, STEP = N * L::THREADS * L::BLOCKS;

  ThreadGroup<L>& group;
  const T* row;
  Column length, first_column;
  int misalignment;  // values between the start of the first pack and the start of the row
  bool is_interior;  // The row has neighbours on both sides, so loads may cross its ends.
  T padding;
  P cache[L::CACHED ? L::CACHED : 1];

  __device__ static int get_rank() {
    return blockIdx.x % L::BLOCKS * L::THREADS + threadIdx.x % L::THREADS;
  }

  __device__ RowFragment(ThreadGroup<L>& group, const T* row, index_t length, bool is_interior,
                         T padding)
      : group(group), row(row), length(length), is_interior(is_interior), padding(padding) {
    misalignment = L::UNALIGNED && length ? (uint64)row / sizeof(T) % N : 0;
    first_column = get_rank() * N - misalignment;
    if constexpr (L::CACHED > 0) {
      // Every load is issued before any is waited for.
      for_each_pack([&](Column column, int slot) { cache[slot] = load(column); });
      for_each_pack([&](Column column, int slot) { cache[slot] = pad_pack(column, cache[slot]); });
    }
  }

  template <typename Visitor>
  __device__ void for_each_pack(Visitor visitor) const {
    if constexpr (L::CACHED > 0) {
#pragma unroll
      for (int slot = 0; slot < L::CACHED; ++slot)
        if (first_column + slot * STEP < length) visitor(first_column + slot * STEP, slot);
    } else {
#pragma unroll 4
      for (Column column = first_column; column < length; column += STEP) visitor(column, 0);
    }
  }

  __device__ bool is_full_pack(Column column) const {
    return !L::UNALIGNED || (column >= 0 && column + N <= length);
  }
  __device__ auto get_mask(Column column) const { return LaneMask<N>(-column, length - column); }

  __device__ P load(Column column) const {
    if (is_interior || is_full_pack(column)) return load_aligned<N>(row + column);
    return get_mask(column).load(row + column);
  }

  __device__ P pad_pack(Column column, P pack) const {
    if (is_full_pack(column)) return pack;
    return make_pack<T, N>([&](int i) { return get_mask(column).has(i) ? pack.get(i) : padding; });
  }

  __device__ P get_pack(Column column, int slot) {
    if constexpr (L::CACHED == 0) return pad_pack(column, load(column));
    // Prevents the compiler from keeping the previous pass's upcast values in registers.
    if constexpr (sizeof(P) == 16 && sizeof(T) == 2)
      for (uint32& word : cache[slot].words) asm volatile("" : "+r"(word));
    return cache[slot];
  }

  __device__ int count_padding() const {
    return L::UNALIGNED ? misalignment + (-(misalignment + (int)length) & (N - 1)) : 0;
  }

  template <typename Total, typename Map, typename Combine>
  __device__ Total map_reduce(Total total, Map map, Combine combine) {
    for_each_pack([&](Column column, int slot) {
      const P pack = get_pack(column, slot);
      A partial = map((A)pack.get(0));
#pragma unroll
      for (int i = 1; i < N; ++i) partial = combine(partial, map((A)pack.get(i)));
      total = combine(total, (Total)partial);
    });
    return group.reduce(total, combine);
  }

  template <typename Map>
  __device__ Sum sum(Map map) {
    return map_reduce(Sum(0), map, [](auto a, auto b) { return a + b; });
  }

  // Loads the weights or biases for the pack at `column`. For unaligned cached rows, `vector` has
  // N copies at a stride of `step`, one of which has the row's alignment.
  __device__ P load_parameter(const T* vector, int step, Column column) const {
    if constexpr (L::UNALIGNED && !L::CACHED)
      return load_unaligned<N>(vector + column, vector, vector + length);
    return load_aligned<N>(vector + misalignment * step + column);
  }

  template <typename Result>
  __device__ void store(T* out, Result result) {
    for_each_pack([&](Column column, int slot) {
      const P pack = result(column, get_pack(column, slot));
      if (is_full_pack(column)) store_aligned<N>(out + column, pack);
      else get_mask(column).store(out + column, pack);
    });
  }
};

// All threads of a block iterate together, because each must arrive at the group's barriers.
template <typename L, typename Body>
__device__ inline void for_each_row(index_t rows, index_t length, Body body) {
  constexpr int BLOCK_ROWS = L::BLOCK / L::THREADS;
  ThreadGroup<L> group;
  grid_stride_loop<L::BLOCKS>((rows + BLOCK_ROWS - 1) / BLOCK_ROWS, [&](index_t task) {
    const index_t row = task * BLOCK_ROWS + threadIdx.x / L::THREADS;
    body(group, row, row < rows ? length : 0, row > 0 && row + 1 < rows);
  });
}

#if CLUSTERED
#define ROW_KERNEL \
  __global__ void __launch_bounds__(L::BLOCK, 1024 / L::BLOCK) __cluster_dims__(L::BLOCKS, 1, 1)
#else
#define ROW_KERNEL __global__ void __launch_bounds__(L::BLOCK, 1024 / L::BLOCK)
#endif

template <typename L, bool IS_LOG, typename T = typename L::T>
ROW_KERNEL softmax(const T* x, T* y, index_t rows, index_t length) {
  typedef OpMath<T> A;
  const A lowest = -__uint_as_float(0x7f800000);
  const auto exponential = [](A value) -> A {
    // The error of __expf is about 2^-21, far below the resolution of a 16-bit float.
    if constexpr (sizeof(T) == 2) return __expf(value);
    else return exp(value);
  };
  for_each_row<L>(rows, length, [&](auto& group, index_t row, index_t extent, bool is_interior) {
    RowFragment<L> fragment(group, x + row * length, extent, is_interior, T(lowest));
    // fmax drops a NaN, but the sum keeps it.
    const A row_max =
        fragment.map_reduce(lowest, [](A v) { return v; }, [](A a, A b) { return fmax(a, b); });
    const A total = fragment.sum([&](A value) { return exponential(value - row_max); });
    const A norm = IS_LOG ? log(total) : 1 / total;
    fragment.store(y + row * length, [&](auto, auto pack) {
      return make_pack<T, L::N>([&](int i) {
        const A value = (A)pack.get(i) - row_max;
        return T(IS_LOG ? value - norm : exponential(value) * norm);
      });
    });
  });
}

// `means` and `rstds` may be null.
template <typename L, bool CENTERED, bool HAS_WEIGHT, bool HAS_BIAS, typename T = typename L::T>
ROW_KERNEL normalize(const T* x, T* y, index_t rows, index_t length, const T* weight, const T* bias,
                     index_t step, OpMath<T>* means, OpMath<T>* rstds, double eps) {
  typedef OpMath<T> A;
  for_each_row<L>(rows, length, [&](auto& group, index_t row, index_t extent, bool is_interior) {
    // A value of the row is close enough to the mean for the padding to be subtracted accurately.
    const T padding = CENTERED && L::UNALIGNED && extent ? x[row * length] : T{};
    RowFragment<L> fragment(group, x + row * length, extent, is_interior, padding);
    const typename RowFragment<L>::Sum count = length;
    A mean = 0;
    if constexpr (CENTERED)
      mean = (fragment.sum([](A v) { return v; }) - fragment.count_padding() * (A)padding) / count;
    const auto square = [&](A value) { return (value - mean) * (value - mean); };
    auto squares = fragment.sum(square);
    if constexpr (CENTERED && L::UNALIGNED) squares -= fragment.count_padding() * square(padding);
    const A rstd = rsqrt((A)(squares / count) + (A)eps);
    fragment.store(y + row * length, [&](auto column, auto pack) {
      A values[L::N];
#pragma unroll
      for (int i = 0; i < L::N; ++i) values[i] = ((A)pack.get(i) - mean) * rstd;
      if constexpr (HAS_WEIGHT) {
        const auto scale = fragment.load_parameter(weight, step, column);
#pragma unroll
        for (int i = 0; i < L::N; ++i) values[i] *= (A)scale.get(i);
      }
      if constexpr (HAS_BIAS) {
        const auto shift = fragment.load_parameter(bias, step, column);
#pragma unroll
        for (int i = 0; i < L::N; ++i) values[i] += (A)shift.get(i);
      }
      return make_pack<T, L::N>([&](int i) { return T(values[i]); });
    });
    if (extent && fragment.get_rank() == 0) {
      if (means) means[row] = mean;
      if (rstds) rstds[row] = rstd;
    }
  });
}
