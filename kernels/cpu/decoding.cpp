// The key-value cache, and attention over it. One thread takes a whole head of a token.
#include "kernels/decoding.h"

#include <algorithm>
#include <array>
#include <limits>

#include "kernels/cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/decoding.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/curves.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/sampling.h"
#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace trainer::cpu::HWY_NAMESPACE {
namespace {

// The softmax keeps a running maximum and sum, so that only a block of scores exists at a time.
void attend(const CachedAttention& op, int64_t token, int64_t head) {
  const int64_t size = op.heads.size;
  // A full ring is read as it lies: attention does not care for the order.
  const int64_t length = std::min<int64_t>(op.positions.data<int32_t>()[token] + 1, op.cache.context);
  const int64_t offset =
      op.cache.offset(op.heads, op.slots.data<int32_t>()[token], head / (op.heads.query / op.heads.key_value));
  const float* query = row_of(op.qkv, token) + head * size;
  float* out = row_of(op.out, token) + head * size;
  const auto scale_out = [&](float factor) HWY_ATTR {
    for_vectors(size, [&](auto at) HWY_ATTR { at.set(out, at.get(out) * splat(factor)); });
  };

  std::fill_n(out, size, 0.0F);
  float largest = std::numeric_limits<float>::lowest();
  float total = 0;
  std::array<float, 128> scores;
  for (int64_t first = 0; first < length; first += std::ssize(scores)) {
    const int64_t count = std::min(std::ssize(scores), length - first);
    const float* keys = op.cache.keys.data<float>() + offset + first * size;
    const float* values = op.cache.values.data<float>() + offset + first * size;
    for (int64_t i = 0; i < count; ++i) scores[i] = dot(query, keys + i * size, size) * op.scale * kLog2E;
    if (op.soft_cap > 0) {
      for_vectors(count, [&](auto at) HWY_ATTR {
        at.set(scores.data(), soft_capped(at.get(scores.data()), op.soft_cap * kLog2E).value);
      });
    }

    const float raised = std::max(largest, max_of(scores.data(), count));
    const float shrink = GetLane(power_of_two(splat(largest - raised)));
    largest = raised;
    total = total * shrink + sum_of(count, [&](auto at) HWY_ATTR {
              const Floats weight = power_of_two(at.get(scores.data()) - splat(largest));
              at.set(scores.data(), weight);
              return weight;
            });
    scale_out(shrink);
    for (int64_t i = 0; i < count; ++i) {
      const Floats weight = splat(scores[i]);
      for_vectors(size, [&](auto at) HWY_ATTR { at.set(out, MulAdd(at.get(values + i * size), weight, at.get(out))); });
    }
  }
  scale_out(1 / total);
}

void cached_attention(const Team& team, const CachedAttention& op) {
  team.for_rows(op.qkv.rows * op.heads.query, 2 * std::min(op.longest, op.cache.context) * op.heads.size,
                [&](int64_t index) HWY_ATTR { attend(op, index / op.heads.query, index % op.heads.query); });
}

}  // namespace
}  // namespace trainer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainer::cpu {
namespace {

TRAINER_DISPATCH(cached_attention, CachedAttention)

// Whether the token that comes a whole context later, and takes the same place, is of the same prompt.
bool is_superseded(const AppendToCache& op, int64_t token) {
  const int64_t later = token + op.cache.context;
  return op.prompts.positions && later < op.qkv.rows && op.prompts.positions.data<int32_t>()[later] >= op.cache.context;
}

void append_token(const AppendToCache& op, int64_t token) {
  if (is_superseded(op, token)) return;
  const Heads& heads = op.heads;
  const float* keys = row_of(op.qkv, token) + heads.out_width();
  const float* values = row_of(op.qkv, token) + heads.rotated_width();
  const int64_t first_slot = op.slots.data<int32_t>()[token];
  const int64_t copies = op.copies ? op.copies.data<int32_t>()[token] : 1;
  const int64_t place = op.positions.data<int32_t>()[token] % op.cache.context;
  for (int64_t slot = first_slot; slot < first_slot + copies; ++slot) {
    for (int64_t head = 0; head < heads.key_value; ++head) {
      const int64_t to = op.cache.offset(heads, slot, head) + place * heads.size;
      std::copy_n(keys + head * heads.size, heads.size, op.cache.keys.data<float>() + to);
      std::copy_n(values + head * heads.size, heads.size, op.cache.values.data<float>() + to);
    }
  }
}

void advance_sequence(const AdvanceSequences& op, int64_t row) {
  int32_t& left = op.left.data<int32_t>()[row];
  if (left == 0) return;
  const int32_t id = op.ids.data<int32_t>()[row];
  op.drawn.data<int32_t>()[row * op.drawn.cols + op.counts.data<int32_t>()[row]++] = id;
  const bool stops = (op.stops.data<int32_t>()[id / AdvanceSequences::kIdsPerWord] & AdvanceSequences::bit_of(id)) != 0;
  left = stops ? 0 : left - 1;
  int32_t& position = op.positions.data<int32_t>()[row];
  position = left == 0 ? 0 : position + 1;
}

class CpuDecoding final : public Decoding {
 public:
  explicit CpuDecoding(const Team& team) : team_(team) {}

  void append_to_cache(const AppendToCache& op) override {
    if (op.angles || op.q_weight) {
      rope(team_,
           {op.qkv, op.heads, {{}, op.positions}, op.angles, op.q_weight, op.k_weight, op.eps, {}, op.weight_offset});
    }
    team_.for_rows(op.qkv.rows, op.qkv.cols, [&](int64_t token) { append_token(op, token); });
  }
  void cached_attention(const CachedAttention& op) override { cpu::cached_attention(team_, op); }
  void draw_tokens(const DrawTokens& op) override { cpu::draw_tokens(team_, op); }
  void advance_sequences(const AdvanceSequences& op) override {
    for (int64_t row = 0; row < op.ids.rows; ++row) advance_sequence(op, row);
  }

 private:
  const Team& team_;
};

}  // namespace

std::unique_ptr<Decoding> make_decoding(const Team& team) { return std::make_unique<CpuDecoding>(team); }

}  // namespace trainer::cpu
#endif
