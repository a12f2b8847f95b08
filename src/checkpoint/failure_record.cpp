#include "checkpoint/failure_record.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/hash.h"

namespace trainer {

FailureRecord::FailureRecord(const Recipe& recipe, Job& job) : job_(job), path_(recipe.config.output / "failure.json") {
  Json identity = recipe.identity();
  identity.erase("output");
  config_ = Hasher().add(to_text(identity)).digest();

  Json record = Json::object();
  if (job.rank() == 0 && fs::exists(path_)) {
    // An empty one is what a full disk leaves.
    if (!fs::is_empty(path_)) record = read_json(path_);
    if (!record.contains("config") || record["config"] != config_ || recipe.config.start.overwrites) {
      record = Json::object();
      clear();
    }
  }
  record = Json::parse(job.all_gather(to_text(record)).front());
  step_ = record.value("step", int64_t{0});
  saved_step_ = record.value("saved_step", int64_t{-1});
  if (record.value("times", 0) < 2) return;
  throw InputError("with this config the run has failed twice: {}. Change the config, or remove {} to try again",
                   record.value("reason", ""), path_.string());
}

void FailureRecord::fail(int64_t step, int64_t saved_step, const std::string& reason) {
  const Json record = {{"step", step},
                       {"saved_step", saved_step},
                       {"times", step == step_ || saved_step == saved_step_ ? 2 : 1},
                       {"reason", reason},
                       {"config", config_}};
  try {
    if (job_.rank() == 0) write_file(path_, to_text(record, 2) + "\n");
  } catch (const Error& error) {
    note(error.what());
  }
  job_.barrier();  // a rank that fails ends the others
  throw Error("{}", reason);
}

void FailureRecord::clear() {
  if (job_.rank() == 0) fs::remove(path_);
}

}  // namespace trainer
