// The layout of kernels in which a thread keeps to one pack of columns and walks down the rows. That lets it hold a
// column's weight, or its running sum, in registers.
//
// Along x, the threads and blocks cover the columns; a block's share of them is a strip. Along y they take rows in
// turn.
#pragma once

#include <algorithm>

#include "kernels/cuda/reduce.cuh"

namespace trainer::cuda {

struct ColumnGrid {
  dim3 grid;
  dim3 block;
  int pack_size;

  // Each block along y adds a vector to every column sum, so it should have rows enough to be worth that.
  ColumnGrid(DType dtype, int64_t rows, int64_t width, dim3 threads, int64_t most_row_blocks)
      : block(threads), pack_size(cuda::pack_size(dtype)) {
    constexpr int64_t kLeastRows = 32;
    grid = dim3(ceil_div(width, block.x * pack_size), std::min(ceil_div(rows, kLeastRows), most_row_blocks));
  }

  // For a kernel that ends with this many ColumnSums.
  LaunchShape shape(int sums = 0) const { return {grid, block, block.y * strip_floats(sums) * size_of(DType::kF32)}; }
  ScratchSize scratch(int sums) const {
    const int64_t blocks = int64_t{grid.x} * grid.y;
    return {blocks * strip_floats(sums), blocks};
  }

 private:
  int64_t strip_floats(int sums) const { return int64_t{sums} * block.x * pack_size; }
};

inline constexpr int kElementwiseThreads = 256;

// For work in which the columns of a row need nothing from each other.
inline ColumnGrid elementwise_grid(DType dtype, int64_t rows, int64_t width) {
  return {dtype, rows, width, dim3(kWarp, kElementwiseThreads / kWarp), 256};
}

template <class T>
DEVICE int own_column() {
  return (blockIdx.x * blockDim.x + threadIdx.x) * kPackSize<T>;
}

DEVICE int first_own_row() { return blockIdx.y * blockDim.y + threadIdx.y; }
DEVICE int own_row_spacing() { return gridDim.y * blockDim.y; }

// Calls `use(row, fetch(row))` for this thread's rows.
template <class Fetch, class Use>
DEVICE void for_own_rows(int rows, Fetch fetch, Use use) {
  for_batches(first_own_row(), rows, own_row_spacing(), fetch, use);
}

// Where the column sums of K matrices of one width go.
template <int K>
struct ColumnSums {
  float* totals[K];  // null: not wanted
  int64_t width;
  bool accumulate;
  Scratch scratch;

  // The whole grid must call, each thread with the sums over its own rows.
  template <int N>
  DEVICE void finish(const Floats<N> (&sums)[K]) const {
    const int strip = blockDim.x * N;
    const int length = K * strip;
    float* staged = dynamic_shared<float>();
    UNROLL for (int k = 0; k < K; ++k) {
      UNROLL for (int i = 0; i < N; i += 4) {
        store(staged + threadIdx.y * length + k * strip + threadIdx.x * N + i,
              Floats<4>::from([&](int j) { return sums[k][i + j]; }));
      }
    }
    __syncthreads();

    const auto share = [&](int i) {
      Floats<4> sum{};
      for (int y = 0; y < blockDim.y; ++y) sum += load(staged + y * length + i);
      return sum;
    };
    const auto destination = [&](int i) {
      float* total = nullptr;
      UNROLL for (int k = 0; k < K; ++k) total = i >= k * strip ? totals[k] : total;
      const int column = blockIdx.x * strip + i % strip;
      return total != nullptr && column < width ? total + column : nullptr;
    };
    const int blocks = gridDim.y;
    BlockSum{from_slot(scratch, blockIdx.x * blocks, length), static_cast<int>(blockIdx.y), blocks, length, accumulate}
        .add_up(share, destination);
  }
};

}  // namespace trainer::cuda
