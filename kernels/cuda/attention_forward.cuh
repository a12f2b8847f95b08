// Flash attention: each query keeps a running maximum and sum of its softmax, and rescales its output as they change.
// Scores are scaled to base 2, which is also the base of `log_sum_exp`.
#pragma once

#include <cfloat>

#include "kernels/cuda/attention.cuh"

namespace trainer::cuda {

template <class S>
class RunningSoftmax {
 public:
  static constexpr int kOwnRows = S::Result::kOwnRows;

  DEVICE explicit RunningSoftmax(const Attention& op) : scale_(op.scale * kLog2E) {
    // Finite, since a query may see no key of the first steps.
    UNROLL for (float& largest : largest_.values) largest = -FLT_MAX;
  }

  // Turns a step's scores into weights, and returns the factors by which the output so far must shrink.
  DEVICE Floats<kOwnRows> weigh(typename S::Scores& scores) {
    auto step_largest = Floats<kOwnRows>::from([&](int r) { return scores.values[r][0]; });
    scores.for_each([&](float score, int r, int) { step_largest[r] = fmaxf(step_largest[r], score); });
    Floats<kOwnRows> shrink;
    UNROLL for (int r = 0; r < kOwnRows; ++r) {
      const float raised = fmaxf(largest_[r], across_lanes(step_largest[r], Max{}, kQuad) * scale_);
      shrink[r] = power_of_two(largest_[r] - raised);
      largest_[r] = raised;
      sums_[r] *= shrink[r];
    }
    scores.for_each([&](float& score, int r, int) {
      score = power_of_two(fmaf(score, scale_, -largest_[r]));
      sums_[r] += score;
    });
    return shrink;
  }

  // Writes the results of a warp, whose queries start at `query`.
  DEVICE void finish(const Attention& op, const Job& job, int query, typename S::Result& out) const {
    if (query >= job.length) return;
    float* log_sum_exp = element<float>(op.log_sum_exp, job.first_statistic(op.qkv, job.head));
    Floats<kOwnRows> per_sum;
    UNROLL for (int r = 0; r < kOwnRows; ++r) {
      const float sum = across_lanes(sums_[r], Sum{}, kQuad);
      per_sum[r] = __fdividef(1, sum);
      const int position = query + out.row(r);
      if (lane() % kQuad == 0 && position < job.length) log_sum_exp[position] = largest_[r] + log2f(sum);
    }
    out.for_each([&](float& value, int r, int) { value *= per_sum[r]; });
    out.write_to(job.vectors<S>(op.out, job.head), query, S::owned(0).from(S::warp_offset()));
    out.template raise_amax<typename S::T>(op.amax, job.length - query);
  }

 private:
  float scale_;
  Floats<kOwnRows> largest_;
  Floats<kOwnRows> sums_{};  // over this lane's columns only, until the end
};

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kLeastBlocks)
    attention_kernel(const Attention op, const Schedule schedule, const Scoring scoring) {
  await_earlier_kernels();
  using Tile = typename S::Tile;
  const Job job = schedule.job();
  if (job.is_empty<S>()) return;
  S::fetch_owned(0, job.vectors<S>(op.qkv, job.head), job.first_query<S>());
  const KeySweep<S> sweep(job, op.qkv, op.heads, scoring.mask);

  const int query = job.first_query<S>() + S::warp_offset();
  const Tile queries = S::owned(0).from(S::mma_group_offset());
  typename S::Result out{};
  RunningSoftmax<S> softmax(op);
  sweep.run([&](int key, Tile keys, Tile values) {
    auto scores = dot_products<S::kPerWarp, S::kStep>(queries, keys);
    S::await(scores);
    scoring.cap.apply<S>(scores);
    scoring.mask.apply<false>(scores, query, key);
    const auto shrink = softmax.weigh(scores);
    out.for_each([&](float& value, int r, int) { value *= shrink[r]; });
    add_weighted(out, scores, values);
    S::await(out);
  });
  softmax.finish(op, job, query, out);
}

template <class S>
void launch_attention(Stream& stream, const Attention& op) {
  static_assert(S::tile_bytes(1) <= S::kMostSharedBytes);
  const Schedule schedule(op.rows, op.heads.query, S::kOwned);
  stream.launch_early("attention", attention_kernel<S>, {dim3(schedule.blocks()), S::kThreads, S::tile_bytes(1)}, op,
                      schedule, Scoring(op));
}

}  // namespace trainer::cuda
