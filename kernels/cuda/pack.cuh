// How kernels see tensors: as packs of neighbouring elements, each moved by one instruction and computed on in fp32.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <type_traits>

#include "base/arithmetic.h"
#include "kernels/cuda/launchers.h"

// Arrays stay in registers only while every index is a constant, so loops over them must be unrolled and the functions
// that take them inlined.
#define UNROLL _Pragma("unroll")
#define DEVICE __device__ __forceinline__

namespace trainer::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kPackBytes = 16;

struct Bf16 {
  uint16_t bits;
};

template <class T>
inline constexpr int kPackSize = kPackBytes / sizeof(T);

constexpr int pack_size(DType dtype) { return kPackBytes / size_of(dtype); }

template <int N>
struct Floats {
  float values[N];

  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }

  // Element i is `element(i)`.
  template <class Element>
  static DEVICE Floats from(Element element) {
    Floats result;
    UNROLL for (int i = 0; i < N; ++i) result[i] = element(i);
    return result;
  }

  template <class Other>
  DEVICE void operator+=(const Other& other) {
    UNROLL for (int i = 0; i < N; ++i) values[i] += other[i];
  }
};

// Rounds to the nearest even.
DEVICE uint32_t bf16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// N elements as they are in memory.
template <class T, int N = kPackSize<T>>
struct alignas(N * sizeof(T)) Pack {
  static constexpr int kWords = N * sizeof(T) / 4;
  uint32_t words[kWords];

  // The compiler may split an access to any type but its own vectors.
  using Access = std::conditional_t<kWords == 4, uint4, std::conditional_t<kWords == 2, uint2, uint32_t>>;

  DEVICE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000U);
    }
  }

  template <class Values>
  static DEVICE Pack of(const Values& values) {
    Pack pack;
    UNROLL for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        pack.words[i] = __float_as_uint(values[i]);
      } else {
        pack.words[i] = bf16_pair(values[2 * i], values[2 * i + 1]);
      }
    }
    return pack;
  }
};

template <int N, class T>
DEVICE Pack<T, N> load(const T* from) {
  const auto bits = *reinterpret_cast<const typename Pack<T, N>::Access*>(from);
  return std::bit_cast<Pack<T, N>>(bits);
}

template <class T>
DEVICE Pack<T> load(const T* from) {
  return load<kPackSize<T>>(from);
}

template <class T, int N>
DEVICE void store(T* to, const Pack<T, N>& pack) {
  using Access = typename Pack<T, N>::Access;
  *reinterpret_cast<Access*>(to) = std::bit_cast<Access>(pack);
}

template <class T, int N>
DEVICE void store(T* to, const Floats<N>& values) {
  store(to, Pack<T, N>::of(values));
}

// For the few kernels whose elements do not lie in packs.
DEVICE float load_one(const void* array, DType dtype, int64_t index) {
  if (dtype == DType::kF32) return static_cast<const float*>(array)[index];
  return __uint_as_float(uint32_t{static_cast<const uint16_t*>(array)[index]} << 16);
}

DEVICE void store_one(void* array, DType dtype, int64_t index, float value) {
  if (dtype == DType::kF32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] = bf16_pair(value, 0);
  }
}

inline constexpr int kBatch = 4;

// Calls `use(i, fetch(i))` for i from `first` to before `end`. It fetches a batch before it uses any, which keeps
// enough loads in flight, and which the compiler may not do by itself where a store could alias them.
template <class Fetch, class Use>
DEVICE void for_batches(int first, int end, int step, Fetch fetch, Use use) {
#pragma unroll 1
  for (; first < end; first += kBatch * step) {
    decltype(fetch(0)) fetched[kBatch] = {};
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < end) fetched[i] = fetch(first + i * step);
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < end) use(first + i * step, fetched[i]);
    }
  }
}

// Kernels take the seam's operations as they are, and reach into their tensors with these.
DEVICE bool present(const Tensor& tensor) { return tensor.address != nullptr; }

template <class T>
DEVICE T* element(const Tensor& tensor, int64_t index) {
  return static_cast<T*>(tensor.address) + index;
}

template <class T>
DEVICE T* element(const Tensor& tensor, int row, int column) {
  return element<T>(tensor, static_cast<int64_t>(row) * static_cast<int>(tensor.cols) + column);
}

DEVICE int int_at(const Tensor& tensor, int index) { return *element<int32_t>(tensor, index); }

template <class T>
DEVICE T* dynamic_shared() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// The first statement of a kernel that is given to `Stream::launch_early`. It also lets the next such kernel start.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// One instruction, good to two units in the last place. Results below the normal range become zero.
DEVICE float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

inline constexpr float kLog2E = 1.4426950408889634F;

DEVICE float exponential(float x) { return power_of_two(x * kLog2E); }

// Calls `use(T{})`, where T is the type of `first` and of all the `others` that are present.
template <class Use>
void with_element_type(const Tensor& first, std::initializer_list<Tensor> others, Use use) {
  for (const Tensor& other : others) {
    if (other && other.dtype != first.dtype) throw std::logic_error("an operation's tensors differ in type");
  }
  if (first.cols % kWidthMultiple != 0) unsupported("kernel for rows of width", first.cols);
  if (first.dtype == DType::kBf16) return use(Bf16{});
  if (first.dtype == DType::kF32) return use(float{});
  throw std::logic_error("an operation was given integers for activations");
}

}  // namespace trainer::cuda
