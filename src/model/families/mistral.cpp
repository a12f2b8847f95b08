// Mistral: Llama without biases. The first models attend within a sliding window.
#include "model/families/llama.h"

namespace trainer {

struct Mistral : Llama {
  static constexpr std::string_view kClassName = "MistralForCausalLM";

  static void read(const HfConfig& config, TransformerSpec& spec) {
    read_shared(config, {.context = 131072, .kv_heads = 8}, BlockSpec{}, spec);
    const int64_t window = config.size_or_off("sliding_window", 4096);
    read_windows(
        config, window, [&](int64_t /*layer*/) { return window > 0; }, spec);
  }

  static void write(const NewModel& model, Json& config) {
    Llama::write(model, config);
    config["sliding_window"] = nullptr;
  }
};

template Family family<Mistral>();

}  // namespace trainer
