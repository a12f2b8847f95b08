// The grouped products by `wgmma`.
#include "kernels/cuda/experts/experts.h"
#include "kernels/cuda/experts/grouped.cuh"
#include "kernels/cuda/hopper/products.cuh"

namespace trainer::cuda::hopper {
namespace {

// Two warpgroups, each with half of the tile's rows. A multiprocessor has two such blocks, so that the tensor cores
// work for one while the other waits, starts its copies or writes its tile.
struct Warpgroups {
  using T = Bf16;
  template <int kSize>
  using Layout = Swizzled<kSize>;
  static constexpr int kThreads = 2 * kGroupThreads;
  static constexpr int kLeastBlocks = 2;
  static constexpr int kSide = 2 * kPanel;
  static constexpr int kDepth = kPanel;
  static constexpr int kStages = 3;
  using Sums = Accumulator<kWarpRows, kSide>;

  static DEVICE int first_row() { return threadIdx.x / kWarp * kWarpRows; }
  static DEVICE int first_column() { return 0; }

  static DEVICE void publish() {
    show_shared_writes();
    __syncthreads();
  }

  // All warps of a warpgroup must take part, wanted or not.
  template <class Left, class Right>
  static DEVICE void start(Sums& sums, Left left, Right right, bool /*wanted*/) {
    if constexpr (Right::kDeep) {
      const auto rows = left.lines.from(threadIdx.x / kGroupThreads * kGroupWarps * kWarpRows);
      pin(sums);
      begin_product();
      UNROLL for (int k = 0; k < kDepth; k += kDepthAtOnce)
          multiply_tiles<true>(sums, describe(rows, 0, k), describe(right.lines, 0, k));
    } else {
      Fragment rows[kDepth / kDepthAtOnce];
      UNROLL for (int k = 0; k < kDepth; k += kDepthAtOnce) pin(rows[k / kDepthAtOnce] = left.left(first_row(), k));
      pin(sums);
      begin_product();
      UNROLL for (int k = 0; k < kDepth; k += kDepthAtOnce) {
        UNROLL for (int column = 0; column < kSide; column += kPanel)
            multiply_fragment<kPanel>(sums, column, rows[k / kDepthAtOnce], describe(right.lines, k, column));
      }
    }
    end_product();
  }

  static DEVICE void await(Sums& sums) { await_products<0>(sums); }
};

}  // namespace

void grouped_product(Stream& stream, const GroupedProduct& op) { launch_grouped<Warpgroups>(stream, op); }
void grouped_gradient(Stream& stream, const GroupedGradient& op) { launch_grouped<Warpgroups>(stream, op); }

}  // namespace trainer::cuda::hopper
