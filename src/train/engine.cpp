#include "train/engine.h"

namespace trainer {
namespace {

// As measured: the program with its libraries' buffers, and the memory through which ranks talk.
int64_t process_bytes(const Mesh& mesh) {
  return int64_t{26 + (mesh.tensor_parallel.count > 1 ? 8 : 0) + (mesh.data_parallel.count > 1 ? 8 : 0)} << 20;
}

ModelInstance::Options model_options(const Recipe& recipe, const Layout& layout) {
  const Config& config = recipe.config;
  const std::optional<AdapterSpec>& adapter = recipe.model.adapter;
  const ModelInstance::Training training{
      .dropout = config.objective.has_dropout && config.model.dropout > 0,
      .adapter_dropout = config.objective.has_dropout && adapter && adapter->options.dropout > 0,
      .recompute = layout.recompute,
      .views_states = config.polyak.has_value(),
      .keeps_reference = config.objective.needs_reference &&
                         !(adapter ? config.model.adapter->starts_as_base() : config.objective.surveys_reference),
      .most_terms = ceil_div(config.batch.mini, layout.micro * config.batch.group),
      .group = std::min(config.batch.group, ceil_div(config.batch.mini, layout.micro))};
  return {.mesh = layout.mesh,
          .dtype = layout.dtype,
          .operands = layout.operands,
          // Splitting the tokens changes the order of some sums, so `exact` always does it.
          .splits_tokens = layout.mesh.tensor_parallel.count > 1 && (config.sequence_parallel || config.exact),
          .exact = config.exact,
          .sharding = layout.shard,
          .rows = layout.micro * config.objective.rows_per_sample,
          .seq_len = config.data.seq_len,
          .training = recipe.task == Task::kTrain ? std::optional(training) : std::nullopt};
}

int64_t most_updates(const Config& config) {
  return ceil_div(config.batch.global, config.batch.mini) * config.objective.iterations;
}

}  // namespace

Engine::Engine(const Recipe& recipe, const Layout& layout, Backend& backend, Memory source)
    : memory(std::move(source).offloading(layout.offload != Offload::kNone)),
      model(recipe.model, model_options(recipe, layout), backend, memory),
      statistics(recipe.config.objective.statistics, most_updates(recipe.config), layout.mesh.world.communicator,
                 backend, memory),
      objective(recipe.config.objective.make({recipe, layout, model, statistics, backend, memory})),
      evaluator(*objective, {recipe, layout, model, statistics, backend, memory}) {
  memory.expect_on_host(process_bytes(layout.mesh));
  if (recipe.task != Task::kTrain) return;
  state.emplace(recipe, layout, model, backend, memory);
  events.emplace(recipe, [&](const std::string& name) -> State& { return state->keep(name, backend, memory); });
  collector.emplace(state->plan_files(), layout.mesh, backend, memory);
}

}  // namespace trainer
