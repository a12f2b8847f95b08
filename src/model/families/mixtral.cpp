// Mixtral: Mistral with experts, whose weights are normalised.
#include "model/families/with_experts.h"

namespace trainer {

struct Mixtral : WithExperts {
  static constexpr std::string_view kClassName = "MixtralForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    read_shared(config, {.context = 131072, .kv_heads = 8, .norm_eps = 1e-5, .rope = RopeRules{.theta = 1e6}},
                BlockSpec{}, spec);
    give_window(config.size_or_off("sliding_window", 0), spec);
    config.require_off("router_jitter_noise", 0);
    read_experts(config,
                 {.count = 8,
                  .active = 2,
                  .width = spec.ffn_width,
                  .normalises = true,
                  .balance = 0.001,
                  .router = "block_sparse_moe.gate",
                  .prefix = "block_sparse_moe.experts",
                  .gate = "w1",
                  .up = "w3",
                  .down = "w2"},
                 spec);
  }

  static void write(const NewModel& model, Json& config) {
    WithExperts::write(model, config);
    config.update({{"num_local_experts", model.experts}, {"sliding_window", nullptr}});
  }
};

template Family family<Mixtral>();

}  // namespace trainer
