// All that training changes, and that a checkpoint therefore holds.
#pragma once

#include <deque>

#include "config/manifest.h"
#include "config/recipe.h"
#include "model/expert_balance.h"
#include "model/model_instance.h"

namespace trainer {

// One value for each parameter, as a set of files. Each file has one writer.
struct SavedState {
  const State* state = nullptr;
  fs::path folder;  // within the checkpoint
  std::string stem;
  bool is_model = false;  // whether its folder is one that others load
  std::vector<WeightFile> files = {};
  std::vector<int> writers = {};
};

class TrainingState {
 public:
  TrainingState(const Recipe& recipe, const Layout& layout, ModelInstance& model, Backend& backend, Memory& memory);

  // While the run is being built: a further state, which starts at zero.
  State& keep(const std::string& name, Backend& backend, Memory& memory);
  // Starts from these weights, with no other state. Collective.
  void start_from(const ParameterSource& source);

  // Null unless the run keeps one.
  const State* average() { return optimizer.average() ? &*optimizer.average() : nullptr; }
  std::vector<SavedState> plan_files();
  // Whether there are kept states that a step may change although its update is refused.
  bool has_changing_states() const { return kept.size() > (model.reference() != nullptr ? 1 : 0); }

  ModelInstance& model;
  const char* weights_stem;  // of the files of the weights and their average
  Notebook notebook;
  Optimizer optimizer;
  std::vector<KeptState> kept;
  std::optional<ExpertBalance> balance;  // if the model has experts

 private:
  std::deque<State> of_algorithms_;
};

// Of all their files, or of those that one rank writes.
int64_t bytes_of(const std::vector<SavedState>& states, std::optional<int> writer = {});

}  // namespace trainer
