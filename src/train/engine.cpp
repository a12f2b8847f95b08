#include "train/engine.h"

#include <algorithm>

#include "model/mlp.h"
#include "model/transformer.h"

namespace trainer {
namespace {

// As measured: the program with its libraries' buffers, and the memory through which ranks talk.
int64_t process_bytes(const Mesh& mesh) {
  return int64_t{26 + (mesh.replica.count > 1 ? 8 : 0) + (mesh.replicas.count > 1 ? 8 : 0)} << 20;
}

ReplicaShape replica_of(const Config& config, const Mesh& mesh) {
  // Splitting the tokens changes the order of some sums, so `exact` always does it.
  return {mesh.replica, mesh.replica.count > 1 && (config.sequence_parallel || config.exact), config.exact};
}

std::optional<TransformerLayout> lay_out_transformer(const Recipe& recipe, const Mesh& mesh) {
  if (!recipe.transformer) return std::nullopt;
  return TransformerLayout(*recipe.transformer, Shards::granule(mesh.replicas.count), mesh.replica.count,
                           replica_of(recipe.config, mesh).splits_tokens);
}

std::unique_ptr<Model> make_model(Engine& engine) {
  const Config& config = engine.recipe.config;
  const Layout& layout = engine.layout;
  if (config.model.mlp) {
    return std::make_unique<Mlp>(*config.model.mlp, config.objective.likelihood, engine.parameters, layout.micro,
                                 engine.backend, engine.memory);
  }
  const Transformer::Capacity capacity{.dtype = layout.dtype,
                                       .rows = layout.micro * config.objective.rows_per_sample(),
                                       .seq_len = config.data.seq_len,
                                       .backward = engine.recipe.task == Task::kTrain,
                                       .dropout = config.model.dropout > 0,
                                       .recompute = config.model.recompute};
  return std::make_unique<Transformer>(*engine.recipe.transformer, *engine.transformer, capacity,
                                       replica_of(config, layout.mesh), engine.backend, engine.memory);
}

int64_t most_updates(const Config& config) {
  return ceil_div(config.batch.global, config.batch.mini) * config.objective.iterations();
}

}  // namespace

Engine::Engine(const Recipe& recipe, const Layout& layout, Backend& backend, Memory source)
    : recipe(recipe),
      layout(layout),
      backend(backend),
      memory(std::move(source)),
      transformer(lay_out_transformer(recipe, layout.mesh)),
      parameters(transformer ? transformer->table
                             : recipe.config.model.mlp->parameters(Shards::granule(layout.mesh.replicas.count))),
      shards(parameters, layout.mesh,
             recipe.config.shard_optimizer && !recipe.config.optimizer.method.needs_whole_model),
      weights(shards, layout.dtype, backend, memory),
      model(make_model(*this)),
      statistics(most_updates(recipe.config), layout.mesh.world.communicator, backend, memory) {
  const Config& config = recipe.config;
  memory.expect_on_host(process_bytes(layout.mesh));
  objective = config.objective.grpo ? make_grpo(*this) : make_supervised(*this);
  if (config.preview) {
    previewer.emplace(*recipe.transformer, *transformer,
                      Generator::Capacity{layout.dtype, 1, config.data.seq_len, /*shares_scratch=*/true}, backend,
                      memory);
  }
  if (recipe.task == Task::kTrain) build_for_training();
}

void Engine::build_for_training() {
  const Config& config = recipe.config;
  const int64_t most_micro_batches = ceil_div(config.batch.mini, layout.micro);
  gradients.emplace(shards, config.exact, most_micro_batches, backend, memory);
  optimizer.emplace(config.optimizer, config.polyak,
                    OptimizerParts{shards, weights, *model, notebook, backend, memory, layout.dtype, config.exact,
                                   most_micro_batches, layout.micro * config.data.seq_len});
  if (MatrixMethod* method = optimizer->matrix_method())
    std::ranges::move(method->kept_states(), std::back_inserter(kept_states));
  for (const AlgorithmMaker& make : config.algorithms) {
    algorithms.emplace_back(make())->set_up(recipe, [&](const std::string& name) -> State& {
      State& state = algorithms_states_.emplace_back(shards, backend, memory, Use::kOptimizer);
      kept_states.emplace_back(name, name, state, state);
      return state;
    });
  }

  saved_states = plan_saved_states(layout.mesh.world.count, weights, *optimizer, kept_states);
  collector.emplace(saved_states, layout.mesh.replica, backend, memory);
}

const Weights& Engine::keep_first_weights() {
  first_weights_.emplace(shards, layout.dtype, backend, memory);
  kept_states.emplace_back("reference", "reference", first_weights_->master(), *first_weights_);
  return *first_weights_;
}

void Engine::prepare() {
  model->prepare();
  objective->prepare();
  if (previewer) previewer->prepare();
}

void Engine::start_from(const PieceSource& source) {
  weights.load(source);
  if (first_weights_) first_weights_->assign(weights.master());
  if (optimizer) optimizer->reset();
  for (State& state : algorithms_states_) state.clear();
}

void Engine::start_afresh() {
  if (const auto& folder = recipe.config.model.from) return start_from(WeightReader(*folder, kModelStem, parameters));
  start_from([&](const Piece& piece, int64_t first, std::span<float> values) {
    draw_initial_values(recipe.config.seed, piece, first, values);
  });
}

Tensor Engine::gathered(const State& state, DType dtype) {
  return state.gathered(dtype, [&] { return gradients->lend(); });
}

}  // namespace trainer
