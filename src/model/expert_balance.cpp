#include "model/expert_balance.h"

#include <fmt/format.h>

#include <algorithm>

#include "comm/communicator.h"

namespace trainer {

ExpertBalance::ExpertBalance(const TransformerSpec& spec, const Group& replicas, Backend& backend, Memory& memory)
    : spec_(spec),
      replicas_(replicas),
      backend_(backend),
      counts_(memory.take(Use::kScratch, DType::kI64, spec.layers() * spec.experts->count)),
      previous_(memory.take(Use::kScratch, DType::kI64, spec.layers() * spec.experts->count)),
      on_host_(memory.take_host(Use::kScratch, DType::kI64, spec.layers() * spec.experts->count)) {}

template <class Visit>
void ExpertBalance::for_counts(const Visit& visit) {
  for (int64_t layer = 0; layer < spec_.layers(); ++layer) {
    for (int64_t expert = 0; spec_.blocks[layer].has_experts && expert < spec_.experts->count; ++expert)
      visit(fmt::format("experts.{}.{}", layer, expert), of_layer(on_host_, layer).data<int64_t>()[expert]);
  }
}

// Before the first update all counts are zero. That gives no gradient, and nor would equal shares.
void ExpertBalance::begin_step(const Notebook& notebook) {
  std::fill_n(on_host_.data<int64_t>(), on_host_.size(), 0);
  for_counts([&](const std::string& key, int64_t& count) {
    if (const auto found = notebook.find(key); found != notebook.end()) count = static_cast<int64_t>(found->second);
  });
  backend_.copy(previous_, on_host_);
  has_updated_ = false;
}

void ExpertBalance::begin_update(int64_t tokens) {
  backend_.zero(counts_);
  // Each token is counted `active` times, so a share of the tokens is that many times a share of the counts.
  const ExpertsSpec& experts = *spec_.experts;
  weight_of_token_ = static_cast<float>(experts.balance * static_cast<double>(experts.count * experts.active) /
                                        static_cast<double>(spec_.layers_with_experts() * tokens));
}

void ExpertBalance::end_update() {
  replicas_.communicator->all_reduce(counts_).wait();
  backend_.copy(previous_, counts_);
  backend_.copy(on_host_, counts_);
  has_updated_ = true;
}

Metrics ExpertBalance::end_step(Notebook& notebook) {
  if (!has_updated_) return {{"expert_load", std::nullopt}, {"idle_experts", std::nullopt}};
  int64_t busiest = 0, total = 0, idle = 0;
  for_counts([&](const std::string& key, int64_t count) {
    notebook[key] = static_cast<double>(count);
    busiest = std::max(busiest, count);
    total += count;
    idle += count == 0 ? 1 : 0;
  });
  // All layers have the same mean.
  const auto all_experts = static_cast<double>(spec_.layers_with_experts() * spec_.experts->count);
  return {{"expert_load", static_cast<double>(busiest) * all_experts / static_cast<double>(total)},
          {"idle_experts", static_cast<double>(idle)}};
}

}  // namespace trainer
