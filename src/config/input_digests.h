// Hashes all of the base model, and of the data that a fingerprint only samples, without holding up the start: the
// ranks share the files, each reads its own on another thread, and a file's digest is remembered until the file
// changes.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <set>
#include <thread>

#include "comm/job.h"
#include "config/recipe.h"

namespace trainer {

class InputDigests {
 public:
  // By a name that starts with the config's key, such as "data.train 0".
  using Digests = std::map<std::string, std::string>;

  InputDigests(const Recipe& recipe, Job& job);

  // For a checkpoint, which must not wait long. Until files are hashed, their sizes and dates stand in for them.
  // Collective.
  Digests record();
  // The keys whose files are not those that were recorded, as rank 0 sees them. Collective.
  std::set<std::string> changed_since(const Digests& recorded);
  // False if a run that trained all weights recorded other files than this model's. It reads them all, on this rank.
  static bool records_model(const Digests& recorded, const ModelOptions& options);

 private:
  struct Input {
    std::string key;
    std::string name;
    UnhashedData content;
  };
  struct Task {
    const Input* input;
    size_t file;
    std::string digest = {};  // stays empty if the file cannot be read, or changes
  };

  void add(const std::string& key, std::vector<UnhashedData> parts);
  void work(const std::stop_token& stop);
  std::string digest_of(const WatchedFile& file, const std::stop_token& stop);
  Digests gather();

  Job& job_;
  fs::path memory_;  // the folder of remembered digests
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  std::vector<Input> inputs_;
  std::vector<Task> tasks_;  // this rank's
  std::atomic<size_t> tasks_done_ = 0;
  std::atomic<int64_t> bytes_done_ = 0;
  std::jthread worker_;  // last, so that it ends before what it uses
};

}  // namespace trainer
