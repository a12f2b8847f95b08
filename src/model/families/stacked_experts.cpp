#include "model/families/stacked_experts.h"

#include <algorithm>

#include "base/error.h"

namespace trainer {
namespace {

using Tensors = std::map<std::string, SavedTensor>;

// `parts` are the matrices that it stacks, in their order.
void unstack(Tensors& tensors, const std::string& name, int64_t experts, std::span<const Parameter> parts) {
  const auto found = tensors.extract(name);
  if (!found) return;
  SavedTensor part = found.mapped();
  const Parameter& each = parts.front();
  if (const std::string why = part.mismatch({experts, std::ssize(parts) / experts * each.rows, each.cols});
      !why.empty())
    throw InputError("{}: {} {}", part.path.string(), name, why);
  part.shape = each.saved_shape();
  part.bytes /= std::ssize(parts);
  for (const Parameter& parameter : parts) {
    if (!tensors.emplace(parameter.name, part).second)
      throw InputError("{}: {} is there twice, since {} holds it too", part.path.string(), parameter.name, name);
    part.offset += part.bytes;
  }
}

}  // namespace

// In a table, a block's experts come just before its router: each one's gate and up, and then each one's down.
void unstack_experts(Tensors& tensors, const ParameterTable& table) {
  const std::span<const Parameter> all = table.parameters();
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    const Parameter& router = all[i];
    const int64_t experts = router.rows;
    if (router.role != Parameter::Role::kRouter || i < 3 * experts) continue;
    // The stacked form has these names in all families.
    const std::string mlp = fmt::format("model.layers.{}.mlp.", router.layer);
    if (!tensors.contains(mlp + "experts.gate_up_proj")) continue;
    unstack(tensors, mlp + "experts.gate_up_proj", experts, all.subspan(i - 3 * experts, 2 * experts));
    unstack(tensors, mlp + "experts.down_proj", experts, all.subspan(i - experts, experts));
    if (auto gate = tensors.extract(mlp + "gate.weight")) tensors.try_emplace(router.name, gate.mapped());
  }
}

}  // namespace trainer
