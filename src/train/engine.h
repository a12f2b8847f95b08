// Everything that holds memory on a rank. Building one that only counts is how a run's memory is planned.
#pragma once

#include "optim/gradients.h"
#include "optim/optimizer.h"
#include "train/checkpoint_files.h"
#include "train/collector.h"
#include "train/feed.h"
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

  // The weights of `model.from`, or of a new model. Collective.
  void start_afresh();
  // All replicas' values of a state, valid until the next call or backward pass. Collective.
  Tensor gathered(const State& state, DType dtype);

  const Recipe& recipe;
  Layout layout;
  Backend& backend;
  Memory memory;
  TransformerLayout parameters;
  Shards shards;
  Weights weights;
  Transformer model;
  Statistics statistics;
  std::optional<Feed> eval_feed;

  // For training only.
  std::optional<Feed> train_feed;
  std::optional<Gradients> gradients;
  std::optional<Optimizer> optimizer;
  std::vector<SavedState> saved_states;
  std::optional<Collector> collector;
  Tensor snapshot;  // host memory for the files that this rank writes while training goes on
};

}  // namespace trainer
