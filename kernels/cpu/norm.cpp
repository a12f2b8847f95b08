// The residual add, dropout and norm of a token, while it is in the first-level cache.
#include <array>

#include "kernels/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/normalize.h"
#include "kernels/cpu/reduction.h"
#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {
namespace {

void drop(float* out, const float* x, int64_t width, const Dropout& dropout, int64_t token) {
  const uint64_t token_key = random_bits(dropout.key, dropout.places.data<int32_t>()[token]);
  const uint32_t threshold = dropout.threshold();
  const float scale = 1 / (1 - dropout.rate);
#pragma omp simd
  for (int32_t column = 0; column < static_cast<int32_t>(width); ++column) {
    out[column] = x[column] * (static_cast<float>(Dropout::keeps(token_key, column, threshold)) * scale);
  }
}

// Returns the row to be normalised.
const float* add_branch(const AddNorm& op, int64_t token) {
  const float* stream = row_of(op.stream, token);
  if (!op.branch) return stream;

  const float* branch = row_of(op.branch, token);
  if (op.dropout.rate > 0) {
    float* dropped = row_of(op.out, token);  // free until the norm is written, whereas `sum` may be `stream`
    drop(dropped, branch, op.out.cols, op.dropout, token);
    branch = dropped;
  }
  float* sum = row_of(op.sum, token);
  for_vectors(op.out.cols, [&](auto at) HWY_ATTR {
    const Floats scaled = at.get(branch) * splat(op.branch_scale);
    at.set(sum, stream ? at.get(stream) + scaled : scaled);
  });
  return sum;
}

void add_norm(const Team& team, const AddNorm& op) {
  const int64_t width = op.out.cols;
  team.for_rows(op.out.rows, width, [&](int64_t token) HWY_ATTR {
    const float* sum = add_branch(op, token);
    if (op.kind == NormKind::kNone) {
      std::copy_n(sum, width, row_of(op.out, token));
      return;
    }
    const Moments moments = moments_of(op.kind, sum, width, op.eps);
    normalize(row_of(op.out, token), sum, width, moments, {op.weight.data<float>(), op.weight_offset},
              op.bias.data<float>());
    float* saved = op.moments.data<float>() + 2 * token;
    saved[0] = moments.mean;
    saved[1] = moments.reciprocal_deviation;
  });
}

void add_norm_backward(const Team& team, const AddNormBackward& op) {
  const int64_t width = op.d_out.cols;
  const std::array totals{op.d_weight, op.d_bias, op.d_branch_bias};
  sum_over_tokens(team, op.d_out.rows, totals, op.accumulate, [&](int64_t token, const auto& partials) HWY_ATTR {
    const auto [d_weight, d_bias, d_branch_bias] = partials;
    const float* d_out = row_of(op.d_out, token);
    float* d_stream = row_of(op.d_stream, token);
    float* d_branch = row_of(op.d_branch, token);

    if (d_bias) add_to(d_bias, d_out, width);
    if (op.kind == NormKind::kNone) {
      op.add_to_stream ? add_to(d_stream, d_out, width) : void(std::copy_n(d_out, width, d_stream));
    } else {
      const float* saved = op.moments.data<float>() + 2 * token;
      normalize_backward(op.kind, d_stream, op.add_to_stream, d_weight, d_out, row_of(op.sum, token), width,
                         {saved[0], saved[1]}, {op.weight.data<float>(), op.weight_offset});
    }
    if (d_branch) {
      if (op.dropout.rate > 0) drop(d_branch, d_stream, width, op.dropout, token);
      const float* unscaled = op.dropout.rate > 0 ? d_branch : d_stream;
      for_vectors(width, [&](auto at) HWY_ATTR { at.set(d_branch, at.get(unscaled) * splat(op.branch_scale)); });
    }
    if (d_branch_bias) add_to(d_branch_bias, d_branch ? d_branch : d_stream, width);
  });
}

}  // namespace
}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainer::cpu {

int64_t norm_scratch(const Workload& workload) { return partial_sum_floats(workload.tokens, 3, workload.width); }

TRAINER_DISPATCH(add_norm, AddNorm)
TRAINER_DISPATCH(add_norm_backward, AddNormBackward)

}  // namespace trainer::cpu
#endif
