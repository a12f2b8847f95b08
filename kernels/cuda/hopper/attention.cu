#include "kernels/cuda/attention_backward.cuh"
#include "kernels/cuda/attention_forward.cuh"
#include "kernels/cuda/hopper/attention.h"
#include "kernels/cuda/hopper/products.cuh"

namespace trainer::cuda::hopper {
namespace {

// A warpgroup takes turns at products and at the softmax, so a multiprocessor needs several to keep its tensor cores
// busy: kBlocks is as many as the registers allow. Blocks of one warpgroup do best, as they never fall into step.
template <int kSize, int kGroups, int kBlocks>
struct GroupTiling : Tiling<Bf16, kSize, kGroups * kGroupWarps, kWarpRows, kPanel, kPanel, Swizzled<kSize>> {
  static constexpr int kLeastBlocks = kBlocks;
  static constexpr int kPerMmaGroup = kGroupWarps * kWarpRows;
  static constexpr int kMostSharedBytes = 228 * 1024 / kBlocks - 1024;

  static DEVICE int mma_group_offset() { return GroupTiling::warp_offset() & -kPerMmaGroup; }

  static DEVICE void publish() {
    await_own_copies();
    show_writes_to_products();
    __syncthreads();
  }

  template <int kLater = 0, class... Accumulators>
  static DEVICE void await(Accumulators&... results) {
    await_products<kLater>(results...);
  }
};

}  // namespace

void attention(Stream& stream, const Attention& op) {
  if (op.heads.size == 64) {
    launch_attention<GroupTiling<64, 1, 5>>(stream, op);
  } else {
    // Here shared memory has room for only two blocks.
    launch_attention<GroupTiling<128, 2, 2>>(stream, op);
  }
}

void attention_backward(Stream& stream, const AttentionBackward& op, const BackwardScratch& scratch) {
  if (op.forward.heads.size == 64) {
    launch_query_gradient<GroupTiling<64, 1, 4>>(stream, op, scratch);
    launch_key_gradient<GroupTiling<64, 1, 3>>(stream, op, scratch);
  } else {
    launch_query_gradient<GroupTiling<128, 1, 2>>(stream, op, scratch);
    launch_key_gradient<GroupTiling<128, 1, 2>>(stream, op, scratch);
  }
}

}  // namespace trainer::cuda::hopper
