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

DEVICE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// One head's vectors for the tokens of one row, in global memory.
template <class T>
struct Vectors {
  T* first;
  int stride;
  int length;

  DEVICE T* at(int position) const { return first + static_cast<int64_t>(position) * stride; }
};

// A pack of padding makes the rows an odd number of packs apart, so that any eight in a row start in different banks,
// and every address is a thread's base plus a constant.
template <class T, int kSize>
struct Padded {
  static constexpr int kStride = kSize + kPackSize<T>;

  static DEVICE int offset(int row, int column) { return row * kStride + column; }
  static DEVICE T* memory() { return dynamic_shared<T>(); }
};

// Where there is no room for padding: each of eight rows has its packs in another order.
template <class T, int kSize>
struct Permuted {
  static_assert(kSize % (8 * kPackSize<T>) == 0);
  static constexpr int kStride = kSize;

  // The constant part of a column stays out of the permutation, and so becomes an instruction's own offset.
  static DEVICE int offset(unsigned row, unsigned column) {
    constexpr unsigned kSpan = 8 * kPackSize<T>;
    return row * kStride + column / kSpan * kSpan + (column % kSpan ^ row % 8 * kPackSize<T>);
  }
  static DEVICE T* memory() { return dynamic_shared<T>(); }
};

// Vectors in shared memory, one to a row.
template <class T, int kSize, class Layout = Padded<T, kSize>>
struct Tile {
  static constexpr int kRowBytes = Layout::kStride * sizeof(T);

  // In copies, this many neighbouring threads take neighbouring packs of a row.
  static constexpr int kRun = kSize % (8 * kPackSize<T>) == 0 ? 8 : kSize % (4 * kPackSize<T>) == 0 ? 4 : 2;

  T* first;

  DEVICE T* at(int row, int column) const { return first + Layout::offset(row, column); }
  // `row` is a multiple of 8.
  DEVICE Tile from(int row) const { return {first + row * Layout::kStride}; }

  // Shared memory serves eight threads at once; where those span several rows, the rows lie kRun apart, which puts
  // their packs in different banks.
  template <int kThreads>
  static DEVICE int first_own_row() {
    constexpr int kSpanned = 8 / kRun;
    const int run = threadIdx.x % kThreads / kRun;
    return run / 8 * 8 + run % kSpanned * kRun + run % 8 / kSpanned;
  }

  // Deals kRows rows to kThreads threads, and calls `visit(row)` for this thread's.
  template <int kThreads, int kRows, class Visit>
  static DEVICE void for_own_rows(Visit visit) {
    constexpr int kAtOnce = kThreads / kRun;
    const int own = first_own_row<kThreads>();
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
    // All is counted from the thread's first pack, which leaves the compiler few addresses to keep in registers.
    const int own_row = first_own_row<kThreads>();
    const int own_column = threadIdx.x % kRun * kPackSize<T>;
    const T* source = vectors.at(position + own_row) + own_column;
    const int existing = vectors.length - position - own_row;
    for_own_rows<kThreads, kRows>([&](int row) {
      const int down = row - own_row;
      UNROLL for (int across = 0; across < kSize; across += kRun * kPackSize<T>) {
        start_copy<kPackBytes>(at(own_row, own_column) + Layout::offset(down, across),
                               source + down * vectors.stride + across, down < existing);
      }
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
