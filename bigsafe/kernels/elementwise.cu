// Unary, binary and ternary ops, copies and gathers, with any strides.

#define OP(Name, parameters, result)           \
  struct Name {                                \
    template <typename A>                      \
    __device__ A operator() parameters const { \
      return result;                           \
    }                                          \
  };

OP(Copy, (A x), x)
OP(Abs, (A x), x <= 0 ? 0 - x : x)
OP(Neg, (A x), -x)
OP(Relu, (A x), x < 0 ? 0 : x)
OP(Ceil, (A x), ceil(x))
OP(Floor, (A x), floor(x))
OP(Erf, (A x), erf(x))
OP(Exp, (A x), exp(x))
OP(Log, (A x), log(x))
OP(Sqrt, (A x), sqrt(x))
OP(Tanh, (A x), tanh(x))
OP(Reciprocal, (A x), 1 / x)
OP(Sigmoid, (A x), 1 / (1 + exp(-x)))
OP(Add, (A x, A y), x + y)
OP(Sub, (A x, A y), x - y)
OP(Mul, (A x, A y), x* y)
OP(Div, (A x, A y), x / y)
OP(Max, (A x, A y), x > y || x != x ? x : y)
OP(Min, (A x, A y), x < y || x != x ? x : y)
OP(Clip, (A x, A low, A high), (x < low ? low : x) > high ? high : x < low ? low : x)

// The position of a pack of `count` outputs. After `in_row` of them, it continues at `next_row`.
template <int RANK>
struct Cursor {
  index_t offset, coords[RANK], next_row[RANK];
  int in_row, count;
};

// An aligned operand that is contiguous in the output's iteration order.
template <typename Element>
struct Contiguous {
  typedef Element T;
  T* pointer;

  template <typename AnyCursor>
  __device__ T* get_start(const AnyCursor& cursor) const {
    return pointer + cursor.offset;
  }

  template <int N, typename AnyCursor>
  __device__ Pack<T, N> load(const AnyCursor& cursor, T* ptr) const {
    return cursor.count == N ? load_aligned<N>(ptr) : LaneMask<N>(0, cursor.count).load(ptr);
  }

  template <int N, typename AnyCursor>
  __device__ void store(const AnyCursor& cursor, Pack<T, N> pack) const {
    T* ptr = get_start(cursor);
    if (cursor.count == N) store_aligned<N>(ptr, pack);
    else LaneMask<N>(0, cursor.count).store(ptr, pack);
  }
};

struct Identity {
  index_t unused;
  __device__ index_t operator()(int, index_t coordinate) const { return coordinate; }
};

// Rarely called. Not inlining it reduces the kernel's register use.
__device__ __noinline__ index_t wrap_index(index_t index, index_t extent) {
  return (index % extent + extent) % extent;
}

// Reads the coordinate along AXIS from `indices`. Out-of-range indices wrap around.
template <typename I, int AXIS>
struct Indexed {
  const I* indices;
  index_t extent;

  __device__ index_t operator()(int axis, index_t coordinate) const {
    if (axis != AXIS) return coordinate;
    index_t index = indices[coordinate];
    if (index < 0) index += extent;
    return (uint64)index < (uint64)extent ? index : wrap_index(index, extent);
  }
};

template <typename Element, int RANK, typename Lookup = Identity>
struct Strided {
  typedef Element T;
  T* pointer;
  const T *begin, *end;  // the bounds of its memory
  index_t strides[RANK];
  Lookup lookup;

  __device__ T* get_address(const index_t (&coordinates)[RANK]) const {
    T* ptr = pointer;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) ptr += lookup(axis, coordinates[axis]) * strides[axis];
    return ptr;
  }

  __device__ T* get_start(const Cursor<RANK>& cursor) const { return get_address(cursor.coords); }

  template <int N, typename Visitor>
  __device__ void for_each_lane(const Cursor<RANK>& cursor, T* ptr, Visitor visitor) const {
    T* next_row = cursor.in_row < cursor.count ? get_address(cursor.next_row) : ptr;
#pragma unroll
    for (int i = 0; i < N; ++i, ptr += strides[RANK - 1]) {
      if (i == cursor.in_row) ptr = next_row;
      if (i < cursor.count) visitor(i, *ptr);
    }
  }

  template <int N>
  __device__ Pack<T, N> load(const Cursor<RANK>& cursor, T* ptr) const {
    if (N == 1 || (cursor.in_row == N && strides[RANK - 1] == 0)) {
      const T value = *ptr;
      return make_pack<T, N>([&](int) { return value; });
    }
    if (cursor.in_row == N && strides[RANK - 1] == 1) return load_unaligned<N>(ptr, begin, end);
    T values[N] = {};
    for_each_lane<N>(cursor, ptr, [&](int i, T& value) { values[i] = value; });
    return make_pack<T, N>([&](int i) { return values[i]; });
  }

  template <int N>
  __device__ void store(const Cursor<RANK>& cursor, Pack<T, N> pack) const {
    T* ptr = get_start(cursor);
    if (N == 1 || (cursor.in_row == N && strides[RANK - 1] == 1 && (uint64)ptr % sizeof pack == 0))
      store_aligned<N>(ptr, pack);
    else for_each_lane<N>(cursor, ptr, [&](int i, T& value) { value = pack.get(i); });
  }
};

template <typename T, int N, int COUNT>
struct Packs {
  Pack<T, N> items[COUNT];
};

constexpr int BLOCK = 256;

// Each thread has COUNT packs in flight. No row is shorter than N.
template <typename Op, int RANK, int N, int COUNT, typename Out, typename... In>
__global__ void __launch_bounds__(BLOCK)
    elementwise(index_t size, ShapeDivider<RANK> divider, Out out, In... in) {
  constexpr int TASK_SIZE = BLOCK * COUNT * N;
  grid_stride_loop((size + TASK_SIZE - 1) / TASK_SIZE, [&](index_t task) {
    Cursor<RANK> cursors[COUNT];
#pragma unroll
    for (int k = 0; k < COUNT; ++k) {
      Cursor<RANK>& cursor = cursors[k];
      cursor.offset = task * TASK_SIZE + (k * BLOCK + threadIdx.x) * N;
      cursor.count = min(max(size - cursor.offset, 0ll), (index_t)N);
      divider.unravel(cursor.count ? cursor.offset : 0, cursor.coords);
      cursor.in_row = min(divider.shape[RANK - 1] - cursor.coords[RANK - 1], (index_t)N);
      bool carry = true;
      cursor.next_row[RANK - 1] = 0;
#pragma unroll
      for (int axis = RANK - 2; axis >= 0; --axis) {
        cursor.next_row[axis] = cursor.coords[axis] + carry;
        carry = axis && cursor.next_row[axis] == divider.shape[axis];
        if (carry) cursor.next_row[axis] = 0;
      }
    }
    const auto load_packs = [&](const auto& operand, auto element) {
      Packs<decltype(element), N, COUNT> packs;
      decltype(element)* starts[COUNT];
      // A gather waits for its indices once, not once for each pack.
#pragma unroll
      for (int k = 0; k < COUNT; ++k) starts[k] = operand.get_start(cursors[k]);
#pragma unroll
      for (int k = 0; k < COUNT; ++k)
        if (cursors[k].count) packs.items[k] = operand.template load<N>(cursors[k], starts[k]);
      return packs;
    };
    [&](const Packs<typename In::T, N, COUNT>&... packs) {
      typedef typename Out::T T;
#pragma unroll
      for (int k = 0; k < COUNT; ++k)
        if (cursors[k].count)
          out.template store<N>(cursors[k], make_pack<T, N>([&](int i) {
            return T(Op()((OpMath<typename In::T>)packs.items[k].get(i)...));
          }));
    }(load_packs(in, typename In::T{})...);
  });
}
