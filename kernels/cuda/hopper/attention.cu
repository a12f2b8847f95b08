#include "kernels/cuda/attention_backward.cuh"
#include "kernels/cuda/attention_forward.cuh"
#include "kernels/cuda/hopper/attention.h"
#include "kernels/cuda/hopper/tiling.cuh"
#include "kernels/experiments.h"

namespace trainer::cuda::hopper {

void attention(Stream& stream, const Attention& op) {
  if (op.heads.size == 256) return launch_attention<GroupTiling<256, 2, 1>>(stream, op);
  if (is_on(Experiment::kWideAttention) && op.window <= 0) return wide_attention(stream, op);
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
  } else if (op.forward.heads.size == 256) {
    launch_query_gradient<GroupTiling<256, 1, 1>>(stream, op, scratch);
    launch_key_gradient<GroupTiling<256, 1, 1>>(stream, op, scratch);
  } else {
    launch_query_gradient<GroupTiling<128, 1, 2>>(stream, op, scratch);
    launch_key_gradient<GroupTiling<128, 1, 2>>(stream, op, scratch);
  }
}

}  // namespace trainer::cuda::hopper
