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

int64_t ModelSpec::count_active_parameters() const {
  const int64_t all = parameters().count_parameters();
  if (!transformer || !transformer->experts) return all;
  const ExpertsSpec& experts = *transformer->experts;
  return all -
         transformer->layers_with_experts() * (experts.count - experts.active) * 3 * experts.width * transformer->width;
}

double ModelSpec::flops_per_token(int64_t seq_len) const {
  if (!transformer) return 6 * static_cast<double>(parameters().count_parameters());
  int64_t of_blocks = layers() * AttentionLayer::multiply_adds_per_token(*transformer);
  for (const BlockSpec& block : transformer->blocks)
    of_blocks += BlockMlp::multiply_adds_per_token(*transformer, block);
  const int64_t of_attention = AttentionLayer::attending_multiply_adds_per_token(*transformer, seq_len);
  const int64_t all = of_blocks + of_attention + transformer->width * transformer->vocab;
  if (!adapter) return 6 * static_cast<double>(all);
  // A frozen matrix is in two products, not three.
  auto more = static_cast<double>(2 * of_attention);
  const ParameterTable trained = trained_parameters();
  for (const Parameter& parameter : trained.parameters()) {
    const std::string module = module_of(parameter.name.substr(std::string_view(kAdapterPrefix).size()));
    if (module == transformer->names.embedding) continue;
    const double share = transformer->experts ? transformer->experts->share_of(module) : 1;
    more += share * static_cast<double>((adapter->whole.contains(module) ? 2 : 6) * parameter.size());
  }
  return static_cast<double>(4 * all) + more;
}

std::optional<UnsupportedShape> find_unsupported_shape(const TransformerSpec& model, const DeviceInfo& device) {
  const int64_t of_dense = model.layers_with_experts() < model.layers() ? model.ffn_width : 0;
  for (const auto& [key, width] : {std::pair{"model.width", model.width},
                                   {"model.ffn_width", of_dense},
                                   {"model.ffn_width", model.experts ? model.experts->width : 0}}) {
    if (width % device.width_multiple == 0) continue;
    return UnsupportedShape{
        key, fmt::format("on {}, widths must be multiples of {}, not {}", device.name, device.width_multiple, width)};
  }
  if (device.head_sizes.empty() || std::ranges::count(device.head_sizes, model.heads.size) > 0) return std::nullopt;
  return UnsupportedShape{"model.heads", fmt::format("on {}, a head's size must be one of {}, not {}", device.name,
                                                     fmt::join(device.head_sizes, ", "), model.heads.size)};
}

}  // namespace trainer
