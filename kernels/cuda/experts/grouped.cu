// The grouped products by warps: on tensor cores for bf16, and by plain multiply-adds for fp32.
#include "kernels/cuda/experts/experts.h"
#include "kernels/cuda/experts/grouped.cuh"

namespace trainer::cuda {
namespace {

// Four warps, each with a quarter of the tile.
template <class Element, int kWarpSide>
struct Quarters {
  using T = Element;
  using Sums = Accumulator<kWarpSide, kWarpSide>;
  template <int kSize>
  using Layout = Padded<T, kSize>;
  static constexpr int kThreads = 4 * kWarp;
  static constexpr int kLeastBlocks = 2;
  static constexpr int kSide = 2 * kWarpSide;
  static constexpr int kDepth = 32;

  static DEVICE int first_row() { return threadIdx.x / kWarp % 2 * kWarpSide; }
  static DEVICE int first_column() { return threadIdx.x / kWarp / 2 * kWarpSide; }
  static DEVICE void publish() { __syncthreads(); }
  static DEVICE void await(Sums&) {}
};

struct TensorCores : Quarters<Bf16, 64> {
  static constexpr int kStages = 4;

  template <class Left, class Right>
  static DEVICE void start(Sums& sums, Left left, Right right, bool wanted) {
    constexpr int kWarpSide = kSide / 2;
    if (!wanted) return;
    UNROLL for (int k = 0; k < kDepth; k += 16) {
      Fragment a[kWarpSide / 16];
      UNROLL for (int row = 0; row < kWarpSide; row += 16) a[row / 16] = left.left(first_row() + row, k);
      UNROLL for (int column = 0; column < kWarpSide; column += 16) {
        const Fragment b = right.right(first_column() + column, k);
        UNROLL for (int row = 0; row < kWarpSide; row += 16) mma(sums, row, column, a[row / 16], b);
      }
    }
  }
};

struct MultiplyAdds : Quarters<float, 32> {
  static constexpr int kStages = 2;

  template <class Left, class Right>
  static DEVICE void start(Sums& sums, Left left, Right right, bool wanted) {
    if (!wanted) return;
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
      const auto a = Floats<Sums::kOwnRows>::from([&](int r) { return left.at(first_row() + Sums::row(r), k); });
      const auto b =
          Floats<Sums::kOwnColumns>::from([&](int c) { return right.at(first_column() + Sums::column(c), k); });
      sums.for_each([&](float& sum, int r, int c) { sum = fmaf(a[r], b[c], sum); });
    }
  }
};

void check_widths(std::initializer_list<Block> blocks) {
  for (const Block& block : blocks) {
    if (block.dtype != blocks.begin()->dtype) throw std::logic_error("an operation's tensors differ in type");
    if (block.cols % kWidthMultiple != 0) unsupported("kernel for rows of width", block.cols);
  }
}

}  // namespace

void grouped_product(Stream& stream, const GroupedProduct& op) {
  check_widths({op.out, op.x, Block(op.weights)});
  if (op.x.dtype == DType::kF32) return launch_grouped<MultiplyAdds>(stream, op);
  stream.is_hopper() ? hopper::grouped_product(stream, op) : launch_grouped<TensorCores>(stream, op);
}

void grouped_gradient(Stream& stream, const GroupedGradient& op) {
  check_widths({op.d_out, op.x});
  if (op.x.dtype == DType::kF32) return launch_grouped<MultiplyAdds>(stream, op);
  stream.is_hopper() ? hopper::grouped_gradient(stream, op) : launch_grouped<TensorCores>(stream, op);
}

}  // namespace trainer::cuda
