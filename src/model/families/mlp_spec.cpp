#include "model/families/mlp_spec.h"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace trainer {
namespace {

const std::map<std::string, std::optional<Activation>> kActivations = {{"gelu", Activation::kGelu},
                                                                       {"linear", std::nullopt},
                                                                       {"relu", Activation::kRelu},
                                                                       {"sigmoid", Activation::kSigmoid},
                                                                       {"tanh", Activation::kTanh}};

std::string activation_forms() {
  Json one;
  for (const auto& entry : kActivations) one["enum"].push_back(entry.first);
  return to_text({{"anyOf", Json::array({one, {{"type", "array"}, {"items", one}}})}});
}

}  // namespace

MlpSpec MlpSpec::read(Section& model) {
  MlpSpec shape;
  for (const double width :
       model.required<std::vector<double>>("widths", "MLP: the inputs, each hidden layer, and the outputs.", kSize)) {
    if (width != std::floor(width)) model.refuse("widths", fmt::format("{} is not a whole number", width));
    shape.widths.push_back(static_cast<int64_t>(width));
  }
  const Json names = model.any("activations", R"("relu")", activation_forms(),
                               "MLP: `relu`, `tanh`, `sigmoid`, `gelu` or `linear`; or a list, of one for each hidden "
                               "layer.");
  if (!model.has("widths")) return {{1, 1}, {}};  // which is reported later
  if (shape.layers() < 1) model.refuse("widths", "needs at least the inputs and the outputs");
  const size_t hidden = shape.layers() - 1;
  if (names.is_array() && names.size() != hidden) {
    model.refuse("activations", fmt::format("needs one for each hidden layer: {}, not {}", hidden, names.size()));
  }
  for (const Json& name : names.is_array() ? names : Json::array({names})) {
    if (!name.is_string() || !kActivations.contains(name.get<std::string>())) {
      model.refuse("activations", fmt::format("{} is not relu, tanh, sigmoid, gelu or linear", quote(name)));
    }
    shape.activations.insert(shape.activations.end(), names.is_array() ? 1 : hidden, name.get<std::string>());
  }
  return shape;
}

std::optional<MlpSpec> MlpSpec::load(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  if (std::error_code absent; !fs::exists(path, absent)) return std::nullopt;
  Json config = read_json(path);
  if (!config.contains("model_type") || config["model_type"] != kType) return std::nullopt;
  config.erase("model_type");
  config.erase("data");  // what the inputs and outputs mean, which is for the readers of data
  return at_place(path.string(), [&] {
    ConfigReader reader(config);
    Section root = reader.root();
    MlpSpec shape = read(root);
    reader.finish();
    return shape;
  });
}

std::optional<Activation> MlpSpec::activation_of(int64_t layer) const {
  return layer + 1 < layers() ? kActivations.at(activations[layer]) : std::nullopt;
}

std::string MlpSpec::config_json(const Json& data) const {
  return to_text({{"model_type", kType}, {"widths", widths}, {"activations", activations}, {"data", data}}, 2) + "\n";
}

}  // namespace trainer
