// The grouped products, whatever instructions multiply. A block makes one square tile of the result, and passes its
// factors through a ring of stages in shared memory. The grid follows from the shapes alone, and each block reads from
// `starts` which rows are its expert's. An element is one chain of sums in the order of the depth.
//
// A `Core` has:
//   T, kThreads, kLeastBlocks          the factors' type, and the launch bounds
//   kSide, kDepth, kStages             the tile, a step of the depth, and the ring
//   Layout<size>                       of a stage's tiles
//   Sums, first_row(), first_column()  a warp's share of the tile
//   publish()                          a barrier, after which all see the copies that each thread has awaited
//   start(sums, left, right, wanted)   adds a step's product; the sums of a warp that is not `wanted` are dropped
//   await(sums)                        waits for that
#pragma once

#include "kernels/cuda/attention_products.cuh"
#include "kernels/experts.h"

namespace trainer::cuda {

// A row-major matrix in global memory, from some corner on. Beyond its rows and columns it counts as zero.
template <class T>
struct Window {
  T* first;
  int stride;
  int rows;
  int cols;

  static DEVICE Window of(const Block& block, int first_row, int end_row) {
    const int stride = block.row_stride;
    return Window{static_cast<T*>(block.address), stride, end_row, static_cast<int>(block.cols)}.from(first_row, 0);
  }
  // One of the matrices that lie below each other.
  static DEVICE Window of(const Tensor& matrices, int index, int rows) {
    const int cols = matrices.cols;
    return {element<T>(matrices, int64_t{index} * rows * cols), cols, rows, cols};
  }

  DEVICE T* at(int row, int column) const { return first + int64_t{row} * stride + column; }
  DEVICE Window from(int row, int column) const { return {at(row, column), stride, rows - row, cols - column}; }
};

// One step of a factor in shared memory. Its lines run along the depth, or else each is one place of the depth.
template <class Core, bool kLinesAreDeep>
struct Panel {
  using T = typename Core::T;
  static constexpr bool kDeep = kLinesAreDeep;
  static constexpr int kLines = kDeep ? Core::kSide : Core::kDepth;
  static constexpr int kLength = kDeep ? Core::kDepth : Core::kSide;
  using Lines = Tile<T, kLength, typename Core::template Layout<kLength>>;
  static constexpr int kElements = kLines * Lines::kRowBytes / sizeof(T);

  Lines lines;

  // Copies count from the thread's first pack, which leaves the compiler few addresses to keep in registers.
  static DEVICE int own_line() { return Lines::template first_own_row<Core::kThreads>(); }
  static DEVICE int own_place() { return threadIdx.x % Lines::kRun * kPackSize<T>; }
  static DEVICE Window<T> own_part(const Window<T>& factor) { return factor.from(own_line(), own_place()); }

  // Starts to copy a step from this thread's part of the factor, and moves that on to the next step.
  DEVICE void fetch(Window<T>& own) const {
    constexpr int kAtOnce = Core::kThreads / Lines::kRun;
    static_assert(kLines % kAtOnce == 0);
    T* to = lines.at(own_line(), own_place());
    UNROLL for (int down = 0; down < kLines; down += kAtOnce) {
      UNROLL for (int across = 0; across < kLength; across += Lines::kRun * kPackSize<T>) {
        start_copy<kPackBytes>(to + Core::template Layout<kLength>::offset(down, across), own.at(down, across),
                               down < own.rows && across < own.cols);
      }
    }
    own = kDeep ? own.from(0, Core::kDepth) : own.from(Core::kDepth, 0);
  }

  // 16 rows of a left factor, and 16 columns of a right one, from place `k` of the depth on.
  DEVICE Fragment left(int row, int k) const {
    if constexpr (kDeep) {
      return load_fragment<Role::kLeftRows>(lines, row, k);
    } else {
      const Fragment f = load_fragment<Role::kRightRows>(lines, k, row);
      return {{f.squares[0], f.squares[2], f.squares[1], f.squares[3]}};
    }
  }
  DEVICE Fragment right(int column, int k) const {
    if constexpr (kDeep) {
      return load_fragment<Role::kRightColumns>(lines, column, k);
    } else {
      return load_fragment<Role::kRightRows>(lines, k, column);
    }
  }
  DEVICE T at(int side, int k) const { return kDeep ? *lines.at(side, k) : *lines.at(k, side); }
};

template <class Core, bool kLeftDeep, bool kRightDeep>
struct TileProduct {
  using T = typename Core::T;
  using Left = Panel<Core, kLeftDeep>;
  using Right = Panel<Core, kRightDeep>;
  static constexpr int kStageElements = Left::kElements + Right::kElements;
  static constexpr int kSharedBytes = Core::kStages * kStageElements * sizeof(T);

  static DEVICE T* memory() { return Core::template Layout<Core::kDepth>::memory(); }

  // The factors are as they lie in memory, from the tile's corner on. Of `out`, only the size is used.
  template <class Out>
  static DEVICE typename Core::Sums multiply(const Window<T>& left, const Window<T>& right, const Window<Out>& out) {
    const int steps = ((kLeftDeep ? left.cols : left.rows) + Core::kDepth - 1) / Core::kDepth;
    const auto stage = [](int step) { return memory() + step % Core::kStages * kStageElements; };
    Window<T> own_left = Left::own_part(left), own_right = Right::own_part(right);
    const auto fetch = [&](int step) {
      if (step < steps) {
        Left{{stage(step)}}.fetch(own_left);
        Right{{stage(step) + Left::kElements}}.fetch(own_right);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    const bool wanted = Core::first_row() < out.rows && Core::first_column() < out.cols;
    typename Core::Sums sums{};
#pragma unroll 1
    for (int step = 0; step < Core::kStages - 1; ++step) fetch(step);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      asm volatile("cp.async.wait_group %0;" ::"n"(Core::kStages - 2) : "memory");
      Core::publish();  // which also shows that the step before is done with its stage
      fetch(step + Core::kStages - 1);
      Core::start(sums, Left{{stage(step)}}, Right{{stage(step) + Left::kElements}}, wanted);
      Core::await(sums);
    }
    return sums;
  }
};

// A quad's floats fill a sector as they are.
template <int kRows, int kColumns>
DEVICE void write_sums(const Accumulator<kRows, kColumns>& sums, const Window<float>& out, bool accumulate, void*) {
  UNROLL for (int r = 0; r < sums.kOwnRows; ++r) {
    UNROLL for (int c = 0; c < sums.kOwnColumns; c += 2) {
      if (sums.row(r) >= out.rows || sums.column(c) >= out.cols) continue;
      float* to = out.at(sums.row(r), sums.column(c));
      Floats<2> pair{sums.values[r][c], sums.values[r][c + 1]};
      if (accumulate) pair += load<2>(to);
      store(to, pair);
    }
  }
}

// bf16 goes by way of the stages' memory, so as to write whole packs. The whole block must call.
template <int kRows, int kColumns>
DEVICE void write_sums(const Accumulator<kRows, kColumns>& sums, const Window<Bf16>& out, bool accumulate,
                       Bf16* stages) {
  using Staging = Tile<Bf16, kColumns>;
  const Staging staging = Staging{stages}.from(threadIdx.x / kWarp * kRows);
  __syncthreads();
  if (out.rows <= 0 || out.cols <= 0) return;
  UNROLL for (int r = 0; r < sums.kOwnRows; ++r) {
    UNROLL for (int c = 0; c < sums.kOwnColumns; c += 2)
        store(staging.at(sums.row(r), sums.column(c)), Floats<2>{sums.values[r][c], sums.values[r][c + 1]});
  }
  __syncwarp();
  Staging::template for_own_rows<kWarp, kRows>([&](int row) {
    Staging::for_own_columns([&](int column) {
      if (row >= out.rows || column >= out.cols) return;
      Pack<Bf16> pack = load(staging.at(row, column));
      if (accumulate) {
        const Pack<Bf16> before = load(out.at(row, column));
        pack = Pack<Bf16>::of(Floats<kPackSize<Bf16>>::from([&](int i) { return before[i] + pack[i]; }));
      }
      __stwb(reinterpret_cast<uint4*>(out.at(row, column)), std::bit_cast<uint4>(pack));
    });
  });
}

// The tiles of a result. They go down a band before they go across, so that those in work at one time share both their
// factors in the L2 cache.
struct TileGrid {
  static constexpr int kBand = 8;
  int down;
  int across;

  constexpr int count() const { return down * across; }
  // The tile's place down, as x, and across.
  DEVICE int2 place(int tile) const {
    const int first = tile / (kBand * across) * kBand, within = tile - first * across;
    const int height = min(kBand, down - first);
    return {first + within % height, within / height};
  }
};

// Expert e's tiles are those from number starts[e] / kSide + e down, which leaves each room for its last, partial one.
template <class Core, bool kBackward>
__global__ void __launch_bounds__(Core::kThreads, Core::kLeastBlocks)
    grouped_product_kernel(const GroupedProduct op, const TileGrid tiles) {
  await_earlier_kernels();
  using T = typename Core::T;
  using Product = TileProduct<Core, true, !kBackward>;
  const int2 place = tiles.place(blockIdx.x);
  const auto first_tile = [&](int expert) { return int_at(op.starts, expert) / Core::kSide + expert; };
  int begun = 0;
  for (int e = lane(); e < op.starts.rows - 1; e += kWarp) begun += first_tile(e) <= place.x ? 1 : 0;
  const int expert = __reduce_add_sync(kAllLanes, begun) - 1;
  const int row = int_at(op.starts, expert) + (place.x - first_tile(expert)) * Core::kSide;
  const int end = int_at(op.starts, expert + 1), column = place.y * Core::kSide;
  if (row >= end) return;

  const auto weight = Window<T>::of(op.weights, expert, kBackward ? op.x.cols : op.out.cols);
  const auto out = Window<T>::of(op.out, row, end).from(0, column);
  auto sums = Product::multiply(Window<T>::of(op.x, row, end),
                                kBackward ? weight.from(0, column) : weight.from(column, 0), out);
  sums.for_each([&](float& sum, int, int) { sum *= op.factor; });
  write_sums(sums, out.from(Core::first_row(), Core::first_column()), op.accumulate, Product::memory());
}

template <class Core>
__global__ void __launch_bounds__(Core::kThreads, Core::kLeastBlocks)
    grouped_gradient_kernel(const GroupedGradient op, const TileGrid tiles) {
  await_earlier_kernels();
  using T = typename Core::T;
  const int expert = blockIdx.y;
  const int first = int_at(op.starts, expert), end = int_at(op.starts, expert + 1);
  if (first == end && op.accumulate) return;
  const int2 place = tiles.place(blockIdx.x);
  const int row = place.x * Core::kSide, column = place.y * Core::kSide;
  const auto out = Window<float>::of(op.d_weights, expert, op.d_out.cols).from(row, column);
  const auto sums = TileProduct<Core, false, false>::multiply(Window<T>::of(op.d_out, first, end).from(0, row),
                                                              Window<T>::of(op.x, first, end).from(0, column), out);
  write_sums(sums, out.from(Core::first_row(), Core::first_column()), op.accumulate, nullptr);
}

template <class Core>
void launch_grouped(Stream& stream, const GroupedProduct& op) {
  const TileGrid tiles{static_cast<int>(op.x.rows / Core::kSide + op.starts.rows - 1),
                       static_cast<int>(ceil_div(op.out.cols, Core::kSide))};
  const auto kernel = op.backward ? grouped_product_kernel<Core, true> : grouped_product_kernel<Core, false>;
  const int shared_bytes =
      op.backward ? TileProduct<Core, true, false>::kSharedBytes : TileProduct<Core, true, true>::kSharedBytes;
  stream.launch_early("grouped_product", kernel, {dim3(tiles.count()), Core::kThreads, shared_bytes}, op, tiles);
}

template <class Core>
void launch_grouped(Stream& stream, const GroupedGradient& op) {
  const TileGrid tiles{static_cast<int>(ceil_div(op.d_out.cols, Core::kSide)),
                       static_cast<int>(ceil_div(op.x.cols, Core::kSide))};
  const LaunchShape shape{dim3(tiles.count(), op.starts.rows - 1), Core::kThreads,
                          TileProduct<Core, false, false>::kSharedBytes};
  stream.launch_early("grouped_gradient", grouped_gradient_kernel<Core>, shape, op, tiles);
}

}  // namespace trainer::cuda
