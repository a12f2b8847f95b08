#include "model/layers/grouped_linear.h"

#include <fmt/format.h>

#include "kernels/experts.h"
#include "model/adapter_config.h"

namespace trainer {

GroupedLinear::GroupedLinear(const LinearSpec& spec, const std::string& prefix, int64_t experts, const Scope& scope) {
  LinearSpec of_all = spec;
  of_all.modules.clear();
  std::vector<Parameter> matrices;
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (const LinearSpec::Module& module : spec.modules) {
      of_all.modules.push_back({fmt::format("{}.{}.{}", prefix, expert, module.name), module.outputs});
      matrices.push_back(spec.matrix_of(of_all.modules.back()));
    }
  }
  weight_ = scope.declare(Sharing::kSplit, std::move(matrices), spec.multiple);
  if (scope.parameters.adapter() != nullptr) declare_adapter(spec, of_all, scope);
}

// `place_adapter` has seen to it that all of these modules have one, or none.
void GroupedLinear::declare_adapter(const LinearSpec& spec, const LinearSpec& of_all, const Scope& scope) {
  const AdapterSpec& adapter = *scope.parameters.adapter();
  rank_ = Adapter::padded_rank(adapter);
  low_width_ = rank_ * std::ssize(spec.modules);
  scale_ = static_cast<float>(adapter.options.scale());
  if (!adapter.adapted.contains(scope.prefix + of_all.modules.front().name)) return;
  std::vector<Parameter> downs;
  std::vector<std::vector<Parameter>> ups(spec.modules.size());
  for (const LinearSpec::Module& module : of_all.modules) {
    const auto [down, up] = Adapter::matrices_of(spec, scope.prefix + module.name, module.outputs, scope);
    ups[downs.size() % ups.size()].push_back(up);
    downs.push_back(down);
  }
  for (std::vector<Parameter>& stacked : ups) ups_.push_back(Adapter::declare(spec, std::move(stacked), scope));
  down_ = Adapter::declare(spec, std::move(downs), scope);
}

Block GroupedLinear::part_of(const Block& whole, size_t module) const {
  const int64_t width = whole.cols / std::ssize(ups_);
  return whole.columns(static_cast<int64_t>(module) * width, width);
}

void GroupedLinear::forward(Backend& backend, const UnitWeights& weights, const Tensor& starts, const Tensor& out,
                            const Tensor& x, const Tensor& low) const {
  Experts& experts = backend.experts();
  if (out) experts.grouped_product({Block(out), Block(x), weights[weight_], starts});
  // Weights without the trained table, as of a reference, leave the adapter out.
  if (!weights[down_]) return;
  const Block lows = all_of(low, x.rows);
  experts.grouped_product({.out = lows, .x = Block(x), .weights = weights[down_], .starts = starts, .factor = scale_});
  for (size_t module = 0; out && module < ups_.size(); ++module) {
    experts.grouped_product({.out = part_of(Block(out), module),
                             .x = part_of(lows, module),
                             .weights = weights[ups_[module]],
                             .starts = starts,
                             .accumulate = true});
  }
}

// All that reads `x` comes before `d_x` is written.
void GroupedLinear::backward(Backend& backend, const UnitWeights& weights, const UnitGradients& gradients,
                             const Tensor& starts, const Flow& flow) const {
  Experts& experts = backend.experts();
  const auto differentiate = [&](ParameterId matrices, const Block& d_out, const Block& x) {
    if (gradients[matrices]) experts.grouped_gradient({gradients[matrices], d_out, x, starts, gradients.accumulate()});
  };
  const Block d_out(flow.d_out), x(flow.x), d_x(flow.d_x);
  const Block d_low = all_of(flow.d_low, x.rows);  // times the scale, and so the gradient of A x
  for (size_t module = 0; module < ups_.size(); ++module) {
    experts.grouped_product({.out = part_of(d_low, module),
                             .x = part_of(d_out, module),
                             .weights = weights[ups_[module]],
                             .starts = starts,
                             .backward = true,
                             .factor = scale_});
    differentiate(ups_[module], part_of(d_out, module), part_of(all_of(flow.low, x.rows), module));
  }
  differentiate(down_, d_low, x);
  differentiate(weight_, d_out, x);
  experts.grouped_product({.out = d_x, .x = d_out, .weights = weights[weight_], .starts = starts, .backward = true});
  if (ups_.empty()) return;
  experts.grouped_product(
      {.out = d_x, .x = d_low, .weights = weights[down_], .starts = starts, .backward = true, .accumulate = true});
}

}  // namespace trainer
