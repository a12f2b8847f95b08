// OUTPUT/trainer.json: a config that repeats its run from any working folder.
#pragma once

#include "config/config.h"

namespace trainer {

inline constexpr const char* kRunConfigFile = "trainer.json";

// The full config, with absolute paths and without secrets. Names on the hub must have been given their commits.
Json repeatable_config(const Config& config);

struct NamedPath {
  std::string key;
  fs::path path;
};
// The files, folders and patterns on this machine that the run reads.
std::vector<NamedPath> input_paths(const Config& config);

// Whether two values of a key differ at most in how their paths are written, as a config's and its repeatable one's do.
bool is_same_but_for_paths(const Json& one, const Json& other);

}  // namespace trainer
