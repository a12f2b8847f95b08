// Forward attention in the order of FlashAttention-3: a step's scores start before the step before has added its
// values, and their softmax runs while the tensor cores do that. A step has twice as many keys, which halves the
// barriers and the rescaling.
#include "kernels/cuda/attention_forward.cuh"
#include "kernels/cuda/hopper/attention.h"
#include "kernels/cuda/hopper/tiling.cuh"

namespace trainer::cuda::hopper {
namespace {

constexpr int kWideStep = 128;

// A step's weights, rounded, which keep while the next step's scores take their place.
template <class S>
class Weights {
 public:
  DEVICE void take(const typename S::Scores& scores) {
    UNROLL for (int i = 0; i < kFragments; ++i) pin(fragments_[i] = round_to_fragment(scores, 0, i * kDepthAtOnce));
  }

  DEVICE void start_adding(typename S::Result& out, typename S::Tile values) const {
    pin(out);
    begin_product();
    UNROLL for (int i = 0; i < kFragments; ++i) {
      multiply_fragment<S::kSize>(out, 0, fragments_[i], describe(values, i * kDepthAtOnce, 0));
    }
    end_product();
  }

 private:
  static constexpr int kFragments = S::kStep / kDepthAtOnce;

  Fragment fragments_[kFragments];
};

// ptxas 13.0 moves a wait for products ahead of all the arithmetic in its basic block, and then nothing overlaps. This
// ends the block, with a loop that never runs since `negative` is.
DEVICE void hold_order(int negative) {
#pragma unroll 1
  for (; negative >= 0; --negative) __nanosleep(0);
}

// Steps go backwards from the one that holds the block's own tokens, so that only the first needs a mask.
template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kLeastBlocks)
    wide_attention_kernel(const Attention op, const Schedule schedule) {
  static_assert(S::kStep % S::kOwned == 0);
  await_earlier_kernels();
  const Job job = schedule.job();
  if (job.is_empty<S>()) return;
  const int key_head = job.head / group_size(op.heads);
  const auto keys = job.vectors<S>(op.qkv, key_slot(op.heads, key_head));
  const auto values = job.vectors<S>(op.qkv, value_slot(op.heads, key_head));
  // Values are used a turn later than their keys, so they come with those of the step below.
  const auto fetch_keys = [&](int step) {
    S::streaming(step, 0).template fetch<S::kThreads, S::kStep>(keys, step * S::kStep);
  };
  const auto fetch_ahead = [&](int step) {
    if (step > 0) fetch_keys(step - 1);
    S::streaming(step, 1).template fetch<S::kThreads, S::kStep>(values, step * S::kStep);
  };

  int step = job.first_query<S>() / S::kStep;
  S::fetch_owned(0, job.vectors<S>(op.qkv, job.head), job.first_query<S>());
  fetch_keys(step);
  const int query = job.first_query<S>() + S::warp_offset();
  const typename S::Tile queries = S::owned(0).from(S::mma_group_offset());
  const auto start_scores = [&] { return dot_products<kWarpRows, S::kStep>(queries, S::streaming(step, 0)); };
  RunningSoftmax<S> softmax(op);
  Weights<S> weights;

  S::publish();
  auto scores = start_scores();
  fetch_ahead(step);
  S::await(scores);
  Mask::hide_later_keys<false>(scores, query, step * S::kStep);
  softmax.weigh(scores);
  weights.take(scores);

  typename S::Result out{};
#pragma unroll 1
  while (step > 0) {
    --step;
    S::publish();
    scores = start_scores();
    weights.start_adding(out, S::streaming(step + 1, 1));
    fetch_ahead(step);
    S::template await<1>(scores);
    const auto shrink = softmax.weigh(scores);
    pin(scores);
    hold_order(step * S::kStep - job.length);
    S::await(out);
    out.for_each([&](float& value, int r, int) { value *= shrink[r]; });
    weights.take(scores);
  }
  S::publish();
  weights.start_adding(out, S::streaming(0, 1));
  S::await(out);
  softmax.finish(op, job, query, out);
}

template <class S>
void launch_wide_attention(Stream& stream, const Attention& op) {
  static_assert(S::tile_bytes(1) <= S::kMostSharedBytes);
  const Schedule schedule(op.rows, op.heads.query, S::kOwned);
  stream.launch_early("wide_attention", wide_attention_kernel<S>,
                      {dim3(schedule.blocks()), S::kThreads, S::tile_bytes(1)}, op, schedule);
}

}  // namespace

// Shared memory has room for three blocks, and for one.
void wide_attention(Stream& stream, const Attention& op) {
  if (op.heads.size == 64) {
    launch_wide_attention<GroupTiling<64, 1, 3, kWideStep>>(stream, op);
  } else {
    launch_wide_attention<GroupTiling<128, 2, 1, kWideStep>>(stream, op);
  }
}

}  // namespace trainer::cuda::hopper
