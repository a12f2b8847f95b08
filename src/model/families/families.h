// The families of transformers, by the `model_type` of Hugging Face's config.json. Only this folder knows them apart.
#pragma once

#include "base/json.h"
#include "model/transformer_spec.h"

namespace trainer {

class HfConfig;

// What the config says of a model that starts from new weights.
struct NewModel {
  int64_t layers = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  std::optional<int64_t> ffn_width;
  int64_t context = 0;
  double rope_theta = 0;
  double dropout = 0;
  int64_t experts = 0;  // this and the next are for a family that has them
  int64_t active_experts = 0;
};

struct Family {
  std::string_view class_name;  // in transformers
  bool is_rotary = false;
  bool is_tied_by_default = false;
  bool has_experts = false;
  // Fills in all but the vocabulary. A setting that affects the result is honoured or refused.
  void (*read)(const HfConfig& config, TransformerSpec& spec) = nullptr;
  // Adds the fields of config.json that are its own. A new model is then read like any other.
  void (*write)(const NewModel& model, Json& config) = nullptr;
};

// Each family's file instantiates this for its struct; see plug_in.h.
template <class T>
Family family();

std::vector<std::string> family_names();
std::optional<Family> find_family(std::string_view name);

// The config of the text model within one of Gemma 3 with vision.
Json gemma3_text_config(const HfConfig& whole);

// As transformers 4 and 5 write it. Errors begin with `origin`.
TransformerSpec parse_hf_config(const Json& config, const std::string& origin);
// With some of its fields replaced, by each object of a list in turn. A field that has no effect on the family and that
// the config lacks is refused, as a slip.
TransformerSpec parse_hf_config(const Json& config, const std::string& origin, const Json& overrides);

// Lets a model with rotary positions be loaded with a longer context. It computes the same as before.
void lengthen_context(TransformerSpec& model, int64_t context);

}  // namespace trainer
