// Mistral: Llama without biases. The first models attend within a sliding window, which is refused.
#include "model/families/llama.h"

namespace trainer {

struct Mistral : Llama {
  static constexpr std::string_view kClassName = "MistralForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    read_shared(config, {.context = 131072, .kv_heads = 8}, BlockSpec{}, spec);
    if (!config.mentions("sliding_window"))
      config.refuse("sliding_window is left out, so it is 4096, which is not supported");
    config.require_off("sliding_window", nullptr);
  }

  static void write(const NewModel& model, Json& config) {
    Llama::write(model, config);
    config["sliding_window"] = nullptr;
  }
};

template Family family<Mistral>();

}  // namespace trainer
