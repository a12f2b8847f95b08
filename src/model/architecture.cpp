#include "model/architecture.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"

namespace trainer {
namespace {

double frequency(const Rope& rope, int64_t pair, int64_t pairs) {
  const double plain = std::pow(rope.theta, -static_cast<double>(pair) / static_cast<double>(pairs));
  if (rope.scaling != Rope::Scaling::kLlama3) return plain / rope.factor;
  // Waves that turn often within the original context stay, slow ones are stretched, and those between are blended.
  const double turns = rope.original_context * plain / (2 * std::numbers::pi);
  const double kept = std::clamp(
      (turns - rope.low_frequency_factor) / (rope.high_frequency_factor - rope.low_frequency_factor), 0.0, 1.0);
  return std::lerp(plain / rope.factor, plain, kept);
}

}  // namespace

Architecture Architecture::part(int ranks) const {
  Architecture result = *this;
  result.heads.query /= ranks;
  result.heads.key_value /= ranks;
  result.ffn_width = round_up(ceil_div(ffn_width, ranks), ffn_multiple(ranks));
  return result;
}

float Architecture::attention_scale(int64_t layer) const {
  const double scale = scale_by_head_size ? 1 / std::sqrt(static_cast<double>(heads.size)) : 1;
  return static_cast<float>(scale_by_layer ? scale / static_cast<double>(layer + 1) : scale);
}

double Architecture::flops_per_token(int64_t seq_len) const {
  const int64_t block = width * (heads.qkv_width() + heads.out_width() + ffn_in_width() + ffn_width);
  return 6.0 * static_cast<double>(layers * (block + heads.out_width() * seq_len) + width * vocab);
}

std::vector<float> Architecture::rotary_angles(int64_t positions) const {
  const int64_t pairs = heads.size / 2;
  std::vector<float> table(positions * heads.size);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const auto rate = static_cast<float>(frequency(*rope, pair, pairs));
    for (int64_t position = 0; position < positions; ++position) {
      // The angle is rounded to fp32 because that is what pretrained models saw.
      const double angle = rate * static_cast<float>(position);
      table[position * heads.size + pair] = static_cast<float>(std::cos(angle));
      table[position * heads.size + pairs + pair] = static_cast<float>(std::sin(angle));
    }
  }
  return table;
}

}  // namespace trainer
