#include "train/engine.h"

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

}  // namespace

Engine::Engine(const Recipe& recipe, const Layout& layout, Backend& backend, Memory source)
    : recipe(recipe),
      layout(layout),
      backend(backend),
      memory(std::move(source)),
      parameters(recipe.model, Shards::granule(layout.mesh.replicas.count), layout.mesh.replica.count,
                 replica_of(recipe.config, layout.mesh).splits_tokens),
      shards(parameters.table, layout.mesh, recipe.config.shard_optimizer),
      weights(shards, layout.dtype, backend, memory),
      model(recipe.model, parameters,
            {.dtype = layout.dtype,
             .rows = layout.micro,
             .seq_len = recipe.config.data.seq_len,
             .backward = recipe.task == Task::kTrain,
             .dropout = recipe.config.model.dropout > 0,
             .recompute = recipe.config.model.recompute},
            replica_of(recipe.config, layout.mesh), backend, memory),
      statistics(ceil_div(recipe.config.batch.global, recipe.config.batch.mini), layout.mesh.world.communicator,
                 backend, memory) {
  const Config& config = recipe.config;
  memory.expect_on_host(process_bytes(layout.mesh));
  if (!recipe.corpus.eval.empty()) {
    // Evaluation has no batch size of its own, so it takes one that keeps every replica busy.
    const int64_t samples = round_up(config.batch.global, layout.micro * layout.mesh.replicas.count);
    eval_feed.emplace(Cut{samples, samples, layout.micro}, config.data.seq_len, layout.mesh, backend, memory);
  }
  if (recipe.task == Task::kEvaluate) return;

  train_feed.emplace(Cut{config.batch.global, config.batch.mini, layout.micro}, config.data.seq_len, layout.mesh,
                     backend, memory);
  gradients.emplace(shards, config.exact, ceil_div(config.batch.mini, layout.micro), backend, memory);
  optimizer.emplace(config.optimizer, config.polyak, shards, weights, backend, memory);
  saved_states = plan_saved_states(shards, weights, *optimizer);
  collector.emplace(parameters.table, layout.mesh.replica, backend, memory);
  if (config.checkpoint_every) {
    snapshot =
        memory.take_host(Use::kCheckpoint, DType::kF32, elements_written_by(layout.mesh.world.index, saved_states));
  }
}

void Engine::start_afresh() {
  if (const auto& folder = recipe.config.model.from) {
    weights.load(WeightReader(*folder, kModelStem, parameters.table));
  } else {
    weights.load([&](const Piece& piece, int64_t first, std::span<float> values) {
      draw_initial_values(recipe.config.seed, piece, first, values);
    });
  }
  if (optimizer) optimizer->reset();
}

Tensor Engine::gathered(const State& state, DType dtype) {
  return state.gathered(dtype, [&] { return gradients->lend(); });
}

}  // namespace trainer
