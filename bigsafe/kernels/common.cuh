// Shared by every kernel. It includes no header, so that NVRTC needs no CUDA toolkit.

typedef long long index_t;

// Calls `body` for this cluster's tasks among `count`. A cluster is BLOCKS consecutive blocks.
// Every address derives from the 64-bit task number, so no product is formed in 32 bits.
template <int BLOCKS = 1, typename Body>
__device__ inline void grid_stride_loop(index_t count, Body body) {
  for (index_t task = blockIdx.x / BLOCKS; task < count; task += gridDim.x / BLOCKS) body(task);
}

// Converts a row-major linear index to coordinates, by magic-number division.
template <int RANK>
struct ShapeDivider {
  index_t shape[RANK];
  unsigned long long magic[RANK];
  index_t shift[RANK];

  __device__ void unravel(index_t offset, index_t (&coordinates)[RANK]) const {
#pragma unroll
    for (int axis = RANK - 1; axis > 0; --axis) {
      const index_t outer = (__umul64hi(offset, magic[axis]) + offset) >> (int)shift[axis];
      coordinates[axis] = offset - outer * shape[axis];
      offset = outer;
    }
    coordinates[0] = offset;
  }
};

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

struct alignas(16) bits128 {
  uint64 halves[2];
};

struct float16 {
  uint16 bits;
  float16() = default;
  __device__ explicit float16(float value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct bfloat16 {
  uint16 bits;
  bfloat16() = default;
  __device__ explicit bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    unsigned word = __float_as_uint(value);
    bits = value != value ? 0x7fff : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

// The arithmetic type for T. The overloads only select that type, and are never called.
template <typename T>
__device__ T upcast(T);
__device__ float upcast(float16);
__device__ float upcast(bfloat16);
template <typename T>
using OpMath = decltype(upcast(T{}));

template <typename To, typename From>
__device__ inline To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// N values for one vectorized load or store. Stored as words, narrow values share registers.
template <typename T, int N, bool WORDS = sizeof(T) * N == 16>
struct alignas(sizeof(T) * N) Pack {
  T values[N];
  __device__ T get(int i) const { return values[i]; }
};

template <typename T, int N>
struct alignas(16) Pack<T, N, true> {
  uint32 words[4];
  __device__ T get(int i) const { return bit_cast<Pack<T, N, false>>(*this).get(i); }
};

template <typename T, int N, typename Generator>
__device__ inline Pack<T, N> make_pack(Generator generate) {
  Pack<T, N, false> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.values[i] = generate(i);
  return bit_cast<Pack<T, N>>(pack);
}

// In PTX, or the compiler may split an access to share it with a narrower one in another branch.
template <int N, typename T>
__device__ inline Pack<T, N> load_aligned(const T* pointer) {
  Pack<T, N> pack;
  if constexpr (sizeof pack == 16)
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]),
                   "=r"(pack.words[3])
                 : "l"(pointer));
  else pack = *(const Pack<T, N>*)pointer;
  return pack;
}

template <int N, typename T>
__device__ inline void store_aligned(T* pointer, Pack<T, N> pack) {
  if constexpr (sizeof pack == 16)
    asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(pack.words[0]),
                 "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]), "l"(pointer));
  else *(Pack<T, N>*)pointer = pack;
}

// The lanes of a pack in [from, to), as a bit mask that is converted to predicates at once.
template <int N>
struct LaneMask {
  uint32 bits;

  template <typename I>
  __device__ LaneMask(I from, I to)
      : bits((1u << (int)min(max(to, (I)0), (I)N)) - 1 & ~0u << (int)min(max(from, (I)0), (I)N)) {}
  __device__ bool has(int i) const { return bits >> i & 1; }

  template <typename T>
  __device__ Pack<T, N> load(const T* pointer) const {
    return make_pack<T, N>([&](int i) { return has(i) ? pointer[i] : T{}; });
  }

  template <typename T>
  __device__ void store(T* pointer, Pack<T, N> pack) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (has(i)) pointer[i] = pack.get(i);
  }
};

// Loads a pack from any element address. Lanes outside [begin, end) are not read, and are zero.
template <int N, typename T>
__device__ inline Pack<T, N> load_unaligned(const T* pointer, const T* begin, const T* end) {
  typedef Pack<T, N> P;
  const int shift = (uint64)pointer % sizeof(P);
  const T* aligned = (const T*)((const char*)pointer - shift);
  if (aligned >= begin && aligned + (shift ? 2 * N : N) <= end) {
    if (!shift) return load_aligned<N>(aligned);
    if constexpr (sizeof(P) == 16) {
      const P low = load_aligned<N>(aligned), high = load_aligned<N>(aligned + N);
      uint32 words[8];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = low.words[i], words[i + 4] = high.words[i];
#pragma unroll
      for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
#pragma unroll
      for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
      P pack;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pack.words[i] =
            sizeof(T) < 4 ? __funnelshift_r(words[i], words[i + 1], shift * 8) : words[i];
      return pack;
    }
  }
  return LaneMask<N>(begin - pointer, end - pointer).load(pointer);
}
