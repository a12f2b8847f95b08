#include "model/model_spec.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "model/mlp.h"
#include "model/transformer.h"

namespace trainer {

ParameterTable ModelSpec::parameters() const { return ModelSpec{transformer, mlp}.trained_parameters(); }

ParameterTable ModelSpec::trained_parameters() const {
  ModelParameters declared(Mesh{}, /*splits_tokens=*/false, /*freezes_all=*/false, adapter ? &*adapter : nullptr);
  transformer ? void(TransformerLayers(*transformer, declared)) : void(Mlp::build_layers(*mlp, declared));
  declared.lay_out();
  return declared.trained();
}

double ModelSpec::flops_per_token(int64_t seq_len) const {
  if (!transformer) return 6 * static_cast<double>(parameters().count_parameters());
  const int64_t block =
      AttentionLayer::multiply_adds_per_token(*transformer) + FeedForward::multiply_adds_per_token(*transformer);
  const int64_t of_attention = AttentionLayer::attending_multiply_adds_per_token(*transformer, seq_len);
  const int64_t all = layers() * block + of_attention + transformer->width * transformer->vocab;
  if (!adapter) return 6 * static_cast<double>(all);
  // A frozen matrix is in two products, not three.
  int64_t more = 2 * of_attention;
  const ParameterTable trained = trained_parameters();
  for (const Parameter& parameter : trained.parameters()) {
    const std::string module = module_of(parameter.name.substr(std::string_view(kAdapterPrefix).size()));
    if (module != transformer->names.embedding) more += (adapter->whole.contains(module) ? 2 : 6) * parameter.size();
  }
  return static_cast<double>(4 * all + more);
}

std::optional<UnsupportedShape> find_unsupported_shape(const TransformerSpec& model, const DeviceInfo& device) {
  for (const auto& [key, width] : {std::pair{"model.width", model.width}, {"model.ffn_width", model.ffn_width}}) {
    if (width % device.width_multiple == 0) continue;
    return UnsupportedShape{
        key, fmt::format("on {}, widths must be multiples of {}, not {}", device.name, device.width_multiple, width)};
  }
  if (device.head_sizes.empty() || std::ranges::count(device.head_sizes, model.heads.size) > 0) return std::nullopt;
  return UnsupportedShape{"model.heads", fmt::format("on {}, a head's size must be one of {}, not {}", device.name,
                                                     fmt::join(device.head_sizes, ", "), model.heads.size)};
}

}  // namespace trainer
