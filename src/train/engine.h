// Everything that holds memory on a rank. Building one that only counts is how a run's memory is planned.
#pragma once

#include <deque>

#include "generate/generator.h"
#include "optim/gradients.h"
#include "optim/optimizer.h"
#include "train/checkpoint/checkpoint_files.h"
#include "train/checkpoint/collector.h"
#include "train/objective.h"
#include "train/recipe.h"

namespace trainer {

// How a recipe is run here. None of it changes what is computed, beyond rounding.
struct Layout {
  Mesh mesh;
  DType dtype = DType::kF32;
  int64_t micro = 0;

  std::string precision() const { return dtype == DType::kF32 ? "fp32" : "bf16"; }
};

struct Engine {
  Engine(const Recipe& recipe, const Layout& layout, Backend& backend, Memory source);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // While it is being built: a copy of the weights that the run starts from, which checkpoints keep.
  const Weights& keep_first_weights();

  // Once, in a run that is more than a plan.
  void prepare();
  // Starts from these weights, or from those of `model.from` or of a new model, with no other state. Collective.
  void start_from(const PieceSource& source);
  void start_afresh();

  bool evaluates() const { return !recipe.corpus.eval.empty() || previewer; }
  // All replicas' values of a state, valid until the next call or backward pass. Collective.
  Tensor gathered(const State& state, DType dtype);

  const Recipe& recipe;
  Layout layout;
  Backend& backend;
  Memory memory;
  std::optional<TransformerLayout> transformer;
  ParameterTable parameters;
  Shards shards;
  Weights weights;
  std::unique_ptr<Model> model;
  Statistics statistics;
  std::unique_ptr<Objective> objective;
  std::optional<Generator> previewer;

  // For training only.
  Notebook notebook;
  std::optional<Gradients> gradients;
  std::optional<Optimizer> optimizer;
  std::vector<std::unique_ptr<Algorithm>> algorithms;
  std::vector<KeptState> kept_states;
  std::vector<SavedState> saved_states;
  std::optional<Collector> collector;

 private:
  void build_for_training();

  std::optional<Weights> first_weights_;
  std::deque<State> algorithms_states_;
};

}  // namespace trainer
