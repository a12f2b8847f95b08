#include "kernels/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/families/family_operations.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/curves.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/normalize.h"
#include "kernels/family_operations.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {
namespace {

void soft_cap(const Team& team, const SoftCap& op) {
  team.for_pieces(op.x.size(), kTaskElements, [&](int64_t first, int64_t length) HWY_ATTR {
    float* out = op.out.data<float>() + first;
    const float* x = op.x.data<float>() + first;
    for_vectors(length, [&](auto at) HWY_ATTR {
      at.set(out, hyperbolic_tangent(at.get(x) * splat(1 / op.cap)).value * splat(op.cap));
    });
  });
}

void soft_cap_backward(const Team& team, const SoftCapBackward& op) {
  team.for_pieces(op.x.size(), kTaskElements, [&](int64_t first, int64_t length) HWY_ATTR {
    float* gradient = op.gradient.data<float>() + first;
    const float* x = op.x.data<float>() + first;
    for_vectors(length, [&](auto at) HWY_ATTR {
      at.set(gradient, at.get(gradient) * hyperbolic_tangent(at.get(x) * splat(1 / op.cap)).slope);
    });
  });
}

// The queries, or else the keys.
struct Side {
  Side(const Heads& heads, int64_t index)
      : index(index),
        first(index * heads.out_width()),
        width((index == 0 ? heads.query : heads.key_value) * heads.size) {}

  float& own_sum(const Tensor& sums, int64_t part, int64_t token) const {
    return row_of(sums, part)[2 * token + index];
  }
  float mean(const Tensor& sums, int64_t token) const {
    float total = 0;
    for (int64_t part = 0; part < sums.rows; ++part) total += own_sum(sums, part, token);
    return total / static_cast<float>(sums.rows * width);
  }
  float scale(const NormAcrossHeads& op, int64_t token) const {
    return 1 / std::sqrt(mean(op.squares, token) + op.eps);
  }

  int64_t index, first, width;
};

template <class Body>
HWY_INLINE void for_sides(const Team& team, const NormAcrossHeads& op, const Body& body) {
  team.for_rows(op.unnormed.rows, op.unnormed.cols, [&](int64_t token) HWY_ATTR {
    for (int64_t index = 0; index < 2; ++index) body(token, Side(op.heads, index));
  });
}

void sum_across_heads(const Team& team, const NormAcrossHeads& op) {
  for_sides(team, op, [&](int64_t token, const Side& side) HWY_ATTR {
    const float* x = row_of(op.qkv, token) + side.first;
    side.own_sum(op.squares, op.index, token) = dot(x, x, side.width);
  });
}

void norm_across_heads(const Team& team, const NormAcrossHeads& op) {
  for_sides(team, op, [&](int64_t token, const Side& side) HWY_ATTR {
    float* x = row_of(op.qkv, token) + side.first;
    std::copy_n(x, side.width, row_of(op.unnormed, token) + side.first);
    normalize(x, x, side.width, {0, side.scale(op, token)}, {op.weight.data<float>() + side.first}, nullptr);
  });
}

void sum_across_heads_backward(const Team& team, const NormAcrossHeadsBackward& op) {
  for_sides(team, op.forward, [&](int64_t token, const Side& side) HWY_ATTR {
    const float* d_out = row_of(op.d_qkv, token) + side.first;
    const float* weight = op.forward.weight.data<float>() + side.first;
    const float* x = row_of(op.forward.unnormed, token) + side.first;
    side.own_sum(op.products, op.forward.index, token) =
        sum_of(side.width, [&](auto at) HWY_ATTR { return at.get(d_out) * at.get(weight) * at.get(x); });
  });
}

// A task takes a head through all tokens, so that each weight's gradient has one writer.
void norm_across_heads_backward(const Team& team, const NormAcrossHeadsBackward& op) {
  const Heads& heads = op.forward.heads;
  team.for_pieces(heads.rotated_width(), heads.size, [&](int64_t first, int64_t length) HWY_ATTR {
    const Side side(heads, first < heads.out_width() ? 0 : 1);
    const float* weight = op.forward.weight.data<float>() + first;
    float* d_weight = op.d_weight.elements(first, length).data<float>();
    if (d_weight != nullptr && !op.accumulate) std::fill_n(d_weight, length, 0.0F);
    for (int64_t token = 0; token < op.d_qkv.rows; ++token) {
      float* gradient = row_of(op.d_qkv, token) + first;
      const float* x = row_of(op.forward.unnormed, token) + first;
      const float scale = side.scale(op.forward, token);
      const float along = side.mean(op.products, token) * scale;
      for_vectors(length, [&](auto at) HWY_ATTR {
        const Floats normalised = at.get(x) * splat(scale);
        const Floats d_out = at.get(gradient);
        if (d_weight != nullptr) at.add(d_weight, d_out * normalised);
        at.set(gradient, NegMulAdd(normalised, splat(along), d_out * at.get(weight)) * splat(scale));
      });
    }
  });
}

}  // namespace
}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainer::cpu {
namespace {

TRAINER_DISPATCH(soft_cap, SoftCap)
TRAINER_DISPATCH(soft_cap_backward, SoftCapBackward)
TRAINER_DISPATCH(sum_across_heads, NormAcrossHeads)
TRAINER_DISPATCH(norm_across_heads, NormAcrossHeads)
TRAINER_DISPATCH(sum_across_heads_backward, NormAcrossHeadsBackward)
TRAINER_DISPATCH(norm_across_heads_backward, NormAcrossHeadsBackward)

class CpuFamilyOperations final : public FamilyOperations {
 public:
  explicit CpuFamilyOperations(const Team& team) : team_(team) {}

  void soft_cap(const SoftCap& op) override { cpu::soft_cap(team_, op); }
  void soft_cap_backward(const SoftCapBackward& op) override { cpu::soft_cap_backward(team_, op); }
  void sum_across_heads(const NormAcrossHeads& op) override { cpu::sum_across_heads(team_, op); }
  void norm_across_heads(const NormAcrossHeads& op) override { cpu::norm_across_heads(team_, op); }
  void sum_across_heads_backward(const NormAcrossHeadsBackward& op) override {
    cpu::sum_across_heads_backward(team_, op);
  }
  void norm_across_heads_backward(const NormAcrossHeadsBackward& op) override {
    cpu::norm_across_heads_backward(team_, op);
  }

 private:
  const Team& team_;
};

}  // namespace

std::unique_ptr<FamilyOperations> make_family_operations(const Team& team) {
  return std::make_unique<CpuFamilyOperations>(team);
}

}  // namespace trainer::cpu
#endif
