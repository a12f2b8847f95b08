#include "train/engine.h"

namespace trainer {

Engine::Engine(const Recipe& recipe, const Layout& layout, Backend& backend, Memory::Mode mode)
    : recipe(recipe),
      layout(layout),
      backend(backend),
      memory(backend, mode),
      parameters(recipe.model, Shards::granule(layout.replicas.count)),
      shards(parameters.table, layout.replicas, recipe.config.shard_optimizer),
      weights(shards, layout.dtype, backend, memory),
      model(recipe.model, parameters,
            {.dtype = layout.dtype,
             .rows = layout.micro,
             .seq_len = recipe.config.data.seq_len,
             .backward = recipe.task == Task::kTrain,
             .dropout = recipe.config.model.dropout > 0,
             .recompute = recipe.config.model.recompute},
            backend, memory),
      statistics(ceil_div(recipe.config.batch.global, recipe.config.batch.mini), layout.replicas.communicator, backend,
                 memory) {
  const Config& config = recipe.config;
  if (!recipe.corpus.eval.empty()) {
    // Evaluation has no batch size of its own, so it takes one that keeps every replica busy.
    const int64_t samples = round_up(config.batch.global, layout.micro * layout.replicas.count);
    eval_feed.emplace(Cut{samples, samples, layout.micro}, config.data.seq_len, layout.replicas, backend, memory);
  }
  if (recipe.task == Task::kEvaluate) return;

  train_feed.emplace(Cut{config.batch.global, config.batch.mini, layout.micro}, config.data.seq_len, layout.replicas,
                     backend, memory);
  gradients.emplace(shards, config.exact, ceil_div(config.batch.mini, layout.micro), backend, memory);
  optimizer.emplace(config.optimizer, config.polyak, shards, weights, backend, memory);
  saved_states = plan_saved_states(shards, weights, *optimizer);
  if (config.checkpoint_every) {
    snapshot =
        memory.take_host(Use::kCheckpoint, DType::kF32, elements_written_by(layout.replicas.index, saved_states));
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
