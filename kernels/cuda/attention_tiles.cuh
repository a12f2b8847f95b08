// How attention moves a head's vectors between global and shared memory.
#pragma once

#include "kernels/cuda/pack.cuh"

namespace trainer::cuda {

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy to shared memory. If the source is not `wanted` it is not read, and zeros arrive instead.
template <int kBytes>
DEVICE void start_copy(void* to, const void* from, bool wanted) {
  const int bytes = wanted ? kBytes : 0;
  // Only whole packs can go round the L1 cache.
  if constexpr (kBytes == kPackBytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(kBytes),
                 "r"(bytes)
                 : "memory");
  }
}

// Calls `use(i)` for i below `count`, while the copies that `fetch(i + 1)` has started are on their way. The caller has
// called `fetch(0)`. Item i goes in buffer i % 2: the one barrier both publishes it and frees the other buffer.
template <class Fetch, class Use>
DEVICE void pipeline(int count, Fetch fetch, Use use) {
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    if (i + 1 < count) fetch(i + 1);
    use(i);
  }
}

// One head's vectors for the tokens of one row, in global memory.
template <class T>
struct Vectors {
  T* first;
  int stride;
  int length;

  DEVICE T* at(int position) const { return first + static_cast<int64_t>(position) * stride; }
};

// Vectors in shared memory, one to a row. A pack of padding makes the rows an odd number of packs apart, so that any
// eight in a row start in different banks, and every address is a thread's base plus a constant.
template <class T, int kSize>
struct Tile {
  static constexpr int kStride = kSize + kPackSize<T>;
  static constexpr int kRowBytes = kStride * sizeof(T);

  // In copies, this many neighbouring threads take neighbouring packs of a row.
  static constexpr int kRun = kSize % (8 * kPackSize<T>) == 0 ? 8 : kSize % (4 * kPackSize<T>) == 0 ? 4 : 2;

  T* first;

  DEVICE T* at(int row, int column) const { return first + row * kStride + column; }
  DEVICE Tile from(int row) const { return {at(row, 0)}; }

  // Deals kRows rows to kThreads threads, and calls `visit(row)` for this thread's. Shared memory serves eight threads
  // at once; where those span several rows, the rows lie kRun apart, which puts their packs in different banks.
  template <int kThreads, int kRows, class Visit>
  static DEVICE void for_own_rows(Visit visit) {
    constexpr int kAtOnce = kThreads / kRun;
    constexpr int kSpanned = 8 / kRun;
    const int run = threadIdx.x % kThreads / kRun;
    const int own = run / 8 * 8 + run % kSpanned * kRun + run % 8 / kSpanned;
    UNROLL for (int row = 0; row < kRows; row += kAtOnce) {
      if (kRows % kAtOnce == 0 || row + own < kRows) visit(row + own);
    }
  }

  template <class Visit>
  static DEVICE void for_own_columns(Visit visit) {
    UNROLL for (int pack = 0; pack < kSize / kPackSize<T>; pack += kRun) {
      visit((pack + threadIdx.x % kRun) * kPackSize<T>);
    }
  }

  // The block starts to copy kRows vectors from `position` on. Those past the row's end become zero.
  template <int kThreads, int kRows>
  DEVICE void fetch(const Vectors<T>& vectors, int position) const {
    const T* source = vectors.at(position);
    const int last = vectors.length - 1 - position;
    for_own_rows<kThreads, kRows>([&](int row) {
      const bool exists = row <= last;
      const T* vector = source + min(row, last) * vectors.stride;
      for_own_columns([&](int column) { start_copy<kPackBytes>(at(row, column), vector + column, exists); });
    });
  }

  // A warp writes kRows vectors, from `position` to the row's end at most.
  template <int kRows>
  DEVICE void write_to(const Vectors<T>& vectors, int position) const {
    for_own_rows<kWarp, kRows>([&](int row) {
      if (position + row >= vectors.length) return;
      T* vector = vectors.at(position + row);
      for_own_columns([&](int column) {
        // The default store, by name: nvcc 13.0 splits a plain one into words here.
        __stwb(reinterpret_cast<uint4*>(vector + column), std::bit_cast<uint4>(load(at(row, column))));
      });
    });
  }
};

}  // namespace trainer::cuda
