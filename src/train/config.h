// A whole config: each part's own options, and those of the loop.
#pragma once

#include "data/options.h"
#include "model/options.h"
#include "optim/methods.h"
#include "optim/schedule.h"
#include "train/algorithms.h"

namespace trainer {

struct BatchOptions {
  int64_t global = 0;
  int64_t mini = 0;
  std::optional<int64_t> micro;  // absent for "auto"
};

struct Config {
  fs::path output;
  Length duration;
  uint64_t seed = 0;
  std::string device;
  std::string precision;
  bool exact = false;
  ModelOptions model;
  DataOptions data;
  BatchOptions batch;
  OptimizerOptions optimizer;
  ScheduleOptions schedule;
  std::optional<PolyakOptions> polyak;
  int tensor_ranks = 1;
  bool sequence_parallel = false;
  bool shard_optimizer = false;
  Algorithms algorithms;
  std::optional<Length> eval_every;
  std::optional<int64_t> eval_samples;
  std::optional<Length> checkpoint_every;
  int64_t checkpoints_kept = 0;
  Length log_every;
  bool trace = false;

  std::shared_ptr<const Json> resolved;  // as given, with every default filled in
};

// `name` is the run's, for the default output folder.
Config read_config(ConfigReader& reader, const std::string& name);
// `overrides` are the values of --set.
Config load_config(const fs::path& path, const std::vector<std::string>& overrides);

}  // namespace trainer
