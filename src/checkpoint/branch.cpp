#include "checkpoint/branch.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/resume.h"
#include "metrics/history.h"

namespace trainer {
namespace {

// All but the keys that say what the model is, and what its inputs and outputs stand for.
std::vector<std::string> free_keys(const Json& config) {
  static const std::set<std::string> kOfMeaning = {"tokenizer", "classes",     "label_column",
                                                   "divide_by", "standardize", "ignore_columns"};
  std::vector<std::string> keys = {"model.dropout",    "model.lora.dropout", "model.context",
                                   "model.rope_theta", "model.overrides",    "model.balance"};
  for (const auto& section : config.items()) {
    if (section.key() != "model" && section.key() != "data") keys.push_back(section.key());
  }
  for (const auto& option : config.at("data").items()) {
    if (!kOfMeaning.contains(option.key())) keys.push_back("data." + option.key());
  }
  return keys;
}

void forget(std::string_view owner, Notebook& notebook) {
  std::erase_if(notebook, [&](const auto& entry) { return entry.first.starts_with(owner); });
}

}  // namespace

Manifest open_branch_point(const Config& config, RunIdentity& identity, const std::vector<std::string>& allowed,
                           Job& job) {
  const fs::path checkpoint = config.start.branch->path;
  std::optional<Manifest> manifest = Manifest::read(checkpoint);
  if (const std::string file = find_damage(checkpoint, manifest, job); !file.empty())
    throw InputError("branch: in {}, {} is missing or damaged", checkpoint.string(), file);
  std::vector<std::string> keys = free_keys(*config.resolved);
  keys.insert(keys.end(), allowed.begin(), allowed.end());
  identity.require_same_model(checkpoint, *manifest, keys);

  Progress& progress = manifest->progress;
  // An earlier best checkpoint stays with the other run, and so this one must find its own.
  if (progress.best_step != progress.clock.step) {
    progress.best_step = 0;
    forget("best.", progress.notebook);
  }
  // Or the branch of a run that has stopped early would stop at once.
  if (std::exchange(progress.is_final, false)) forget("early_stopping.", progress.notebook);
  return *manifest;
}

void inherit_history(const Config& config, int64_t step) {
  const fs::path checkpoint = config.start.branch->path, history = checkpoint.parent_path() / History::kFileName;
  if (fs::is_regular_file(history)) {
    History::copy_until(step, history, config.output / History::kFileName);
  } else {
    note(fmt::format("no {} lies beside {}, so the records begin after step {}", History::kFileName,
                     checkpoint.string(), step));
  }
}

}  // namespace trainer
