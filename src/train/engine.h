// Owns everything that holds memory on a rank. Building one that only counts is how a run's memory is planned.
// A command takes the parts from it and hands each to those who use it; no part is handed the engine.
#pragma once

#include "checkpoint/collector.h"
#include "train/evaluation.h"
#include "train/events.h"

namespace trainer {

struct Engine {
  Engine(const Recipe& recipe, const Layout& layout, Backend& backend, Memory source);

  Memory memory;
  ModelInstance model;
  Statistics statistics;
  std::unique_ptr<Objective> objective;
  Evaluator evaluator;

  // For training only.
  std::optional<TrainingState> state;
  std::optional<Events> events;
  std::optional<Collector> collector;
};

}  // namespace trainer
