#include "checkpoint/training_state.h"

#include <algorithm>

#include "base/dealing.h"

namespace trainer {

TrainingState::TrainingState(const Recipe& recipe, const Layout& layout, ModelInstance& model, Backend& backend,
                             Memory& memory)
    : model(model),
      weights_stem(recipe.model.adapter ? kAdapterStem : kModelStem),
      optimizer(recipe.config.optimizer, recipe.config.polyak,
                {model.shards(), model.trained(), model.passes(), notebook, backend, memory, layout.dtype,
                 recipe.config.exact, ceil_div(recipe.config.batch.mini, layout.micro * recipe.config.batch.group),
                 layout.micro * recipe.config.data.seq_len}) {
  if (const auto& transformer = recipe.model.transformer; transformer && transformer->experts)
    balance.emplace(*transformer, layout.mesh.data_parallel, backend, memory);
  if (Weights* reference = model.reference())
    kept.emplace_back("reference", "reference", reference->master(), *reference);
  if (MatrixMethod* method = optimizer.matrix_method())
    std::ranges::move(method->kept_states(), std::back_inserter(kept));
}

State& TrainingState::keep(const std::string& name, Backend& backend, Memory& memory) {
  State& state = of_algorithms_.emplace_back(model.shards(), backend, memory, Use::kOptimizer);
  kept.emplace_back(name, name, state, state);
  return state;
}

void TrainingState::start_from(const ParameterSource& source) {
  model.load(source);
  optimizer.reset();
  for (State& state : of_algorithms_) state.clear();
}

std::vector<SavedState> TrainingState::plan_files() {
  std::vector<SavedState> states = {{&model.trained().master(), "", weights_stem, true}};
  for (size_t i = 0; i < optimizer.moments().size(); ++i)
    states.push_back({&optimizer.moments()[i], kOptimizerFolder, optimizer.moment_names()[i]});
  if (optimizer.average()) states.push_back({&*optimizer.average(), kPolyakFolder, weights_stem, true});
  for (const KeptState& each : kept) states.push_back({each.state, kKeptFolder, each.name});

  Dealer dealer(model.shards().mesh().world.count);
  for (SavedState& saved : states) {
    saved.files = plan_weight_files(saved.stem, saved.state->table());
    for (const WeightFile& file : saved.files)
      saved.writers.push_back(dealer.deal(static_cast<double>(file.elements())));
  }
  return states;
}

int64_t bytes_of(const std::vector<SavedState>& states, std::optional<int> writer) {
  int64_t total = 0;
  for (const SavedState& saved : states) {
    for (size_t i = 0; i < saved.files.size(); ++i)
      total += !writer || saved.writers[i] == writer ? saved.files[i].elements() * size_of(DType::kF32) : 0;
  }
  return total;
}

}  // namespace trainer
