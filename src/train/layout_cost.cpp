#include "train/layout_cost.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "objectives/feed.h"

namespace trainer {
namespace {

// These are assumptions, not measurements. Only their ratios count.
constexpr double kFlopsPerSecond = 400e12;
constexpr double kLinkBytesPerSecond = 100e9;
constexpr double kHostBytesPerSecond = 25e9;  // in each direction
// A micro-batch reads all weights and gradients however short it is, which takes as long as so many more tokens.
constexpr double kTokensOfOverhead = 256;
// Hidden collectives still take processors and bandwidth from the passes.
constexpr double kShareNeverHidden = 0.1;

double slowdown_of(Recompute recompute) {
  return recompute == Recompute::kBlocks ? 1.3 : recompute == Recompute::kActivations ? 1.03 : 1;
}

}  // namespace

LayoutCost::LayoutCost(const Recipe& recipe)
    : config_(recipe.config),
      trained_(static_cast<double>(recipe.model.trained_parameters().count_parameters())),
      frozen_(recipe.model.adapter ? static_cast<double>(recipe.model.parameters().count_parameters()) : 0),
      flops_per_token_(recipe.model.flops_per_token(recipe.config.data.seq_len)),
      // It also reads the experts that a token does not choose.
      tokens_of_overhead_(kTokensOfOverhead * static_cast<double>(recipe.model.parameters().count_parameters()) /
                          static_cast<double>(recipe.model.count_active_parameters())) {
  if (!recipe.teacher) return;
  // It has only a forward pass, and so is gathered once where the student is twice.
  frozen_ += static_cast<double>(recipe.teacher->model.parameters().count_parameters()) / 2;
  flops_per_token_ += recipe.teacher->model.flops_per_token(recipe.config.data.seq_len) / 3;
}

int64_t LayoutCost::busiest_share(const Layout& layout) const {
  const BatchOptions& batch = config_.batch;
  const BatchSizes sizes{batch.global, batch.mini, layout.micro, batch.group};
  return sizes.share(batch.mini, 0, layout.mesh.data_parallel.count);
}

int64_t LayoutCost::bytes_to_other_replicas(const Layout& layout) const {
  const auto rounds = static_cast<double>(ceil_div(busiest_share(layout), layout.micro));
  const double gradients = trained_ * (config_.exact ? 8 : 4);
  const double reductions = std::ceil(rounds / static_cast<double>(config_.batch.group));
  const auto weight_size = static_cast<double>(size_of(layout.dtype));
  double bytes = 0;
  switch (layout.shard) {
    case Sharding::kNone:
      bytes = 2 * gradients;
      break;
    case Sharding::kOptimizer:
      bytes = gradients + trained_ * weight_size;
      break;
    case Sharding::kGradients:
      bytes = reductions * gradients + trained_ * weight_size;
      break;
    case Sharding::kWeights:
      bytes = reductions * gradients + 2 * rounds * (trained_ + frozen_) * weight_size;
      break;
  }
  const int replicas = layout.mesh.data_parallel.count;
  return std::llround(bytes * (replicas - 1) / layout.mesh.world.count);
}

int64_t LayoutCost::bytes_to_host(const Layout& layout) const {
  if (layout.offload == Offload::kNone) return 0;
  const int64_t states =
      std::ssize(config_.optimizer.method.moments) + (config_.polyak ? 1 : 0) + (layout.dtype == DType::kF32 ? 0 : 1);
  const int owners = layout.shard == Sharding::kNone ? layout.mesh.tensor_parallel.count : layout.mesh.world.count;
  return states * size_of(DType::kF32) * std::llround(trained_ / owners);
}

double LayoutCost::seconds(const Layout& layout) const {
  const int64_t share = busiest_share(layout);
  const auto rounds = static_cast<double>(ceil_div(share, layout.micro));
  const auto tokens = static_cast<double>(share * config_.objective.rows_per_sample * config_.data.seq_len);
  const double computing = (tokens + rounds * tokens_of_overhead_) * flops_per_token_ * slowdown_of(layout.recompute) /
                           layout.mesh.tensor_parallel.count / kFlopsPerSecond;
  const double sending = static_cast<double>(bytes_to_other_replicas(layout)) / kLinkBytesPerSecond;
  // Whole gradients are reduced only in the last micro-batch, and the weights gathered in the first.
  const double cover = layout.shard >= Sharding::kGradients ? computing : computing / rounds;
  return computing + std::max(kShareNeverHidden * sending, sending - cover) +
         static_cast<double>(bytes_to_host(layout)) / kHostBytesPerSecond;
}

}  // namespace trainer
