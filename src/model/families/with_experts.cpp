#include "model/families/with_experts.h"

#include "base/arithmetic.h"

namespace trainer {

int64_t WithExperts::count_experts(const HfConfig& config, int64_t fallback) {
  std::optional<int64_t> count;
  for (const char* key : {"num_experts", "num_local_experts"}) {
    if (!config.has(key)) continue;
    const int64_t given = config.at(key) == 0 ? 0 : config.size(key);
    if (count && count != given) config.refuse("num_experts and num_local_experts differ");
    count = given;
  }
  return count.value_or(fallback);
}

void WithExperts::read_experts(const HfConfig& config, ExpertsSpec defaults, TransformerSpec& spec) {
  ExpertsSpec& experts = spec.experts.emplace(std::move(defaults));
  experts.count = count_experts(config, experts.count);
  experts.active = config.size("num_experts_per_tok", experts.active);
  if (experts.active > experts.count)
    config.refuse(
        fmt::format("num_experts_per_tok is {}, and there are only {} experts", experts.active, experts.count));
  // Far beyond any real model, and low enough that the tensors can be listed and no count of bytes can overflow.
  const auto all = static_cast<double>(spec.layers() * experts.count);
  if (experts.count > ExpertsSpec::kMost || all > 1e6 || all * static_cast<double>(spec.width * experts.width) > 1e14)
    config.refuse("its sizes are impossibly large");
  constexpr const char* kBalance = "router_aux_loss_coef";
  experts.balance = config.has(kBalance) && config.at(kBalance) == 0 ? 0 : config.positive(kBalance, experts.balance);
  for (BlockSpec& block : spec.blocks) block.has_experts = true;
}

void WithExperts::give_window(int64_t window, TransformerSpec& spec) {
  for (BlockSpec& block : spec.blocks) block.window = window;
}

void WithExperts::write(const NewModel& model, Json& config) {
  if (model.active_experts > model.experts)
    throw InputError("model.active_experts: must be at most model.experts, {}", model.experts);
  Llama::write(model, config);
  const int64_t width = round_up(ceil_div(8 * model.width, 3 * model.active_experts), 32);
  config.update({{"intermediate_size", model.ffn_width.value_or(width)},
                 {"num_experts_per_tok", model.active_experts},
                 {"router_aux_loss_coef", 0.01}});
}

}  // namespace trainer
