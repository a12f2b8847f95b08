// Reads rotary positions and their scaling, from the sections that transformers 4 and 5 write.
#pragma once

#include "model/families/hf_config.h"
#include "model/transformer_spec.h"

namespace trainer {

// The two kinds of layers, as config.json names them.
inline constexpr const char* kFullAttention = "full_attention";
inline constexpr const char* kSlidingAttention = "sliding_attention";

// How a family reads its section.
struct RopeRules {
  double theta = 10000;
  // Phi's: a part of a head may turn, LongRoPE has older names, and the original context has a default.
  bool is_phi = false;
};

// For a family whose layers all turn alike. The spec must have its context and its heads.
RopeSpec read_rope(const HfConfig& config, const RopeRules& rules, const TransformerSpec& spec);

// For one that has a section for each kind of layer. Version 4's `rope_scaling` is only for the full ones.
RopeSpec read_rope_of_kind(const HfConfig& config, const char* kind, double theta, const TransformerSpec& spec);

// Takes the rotary keys out of `overrides`, and changes `config` as they mean it, whichever version's keys each has.
// What a new section leaves out of the base, the part that turns and the kinds of layers stays as it was.
void override_rope(Json& config, Json& overrides);

}  // namespace trainer
