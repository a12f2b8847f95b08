// What makes a run the one it is, as checkpoints record it and as a resumed run must keep it.
#pragma once

#include "config/input_digests.h"
#include "config/manifest.h"
#include "config/recipe.h"

namespace trainer {

// The keys, such as "batch.global", whose values differ. One that only one side has does not count.
std::vector<std::string> differing_keys(const Json& one, const Json& other);

// The build's id, and any experiments that are on, which change a run's bits as another build does.
std::string build_with_experiments();

class RunIdentity {
 public:
  // What `--allow-change` takes beside the config's keys.
  static constexpr const char* kBuildKey = "build";

  RunIdentity(const Recipe& recipe, HubCommits commits, const Layout& layout, const DeviceInfo& device, Job& job);

  // All but the checksums and `keep`. Collective.
  Manifest manifest(const Progress& progress);
  // Throws InputError if the checkpoint is of another run, in any key but the `allowed` ones. Collective.
  void require_same_run(const fs::path& checkpoint, const Manifest& manifest, const std::vector<std::string>& allowed);
  // The same for the checkpoint that a run branches from.
  void require_same_model(const fs::path& checkpoint, const Manifest& manifest,
                          const std::vector<std::string>& allowed);
  // The same for the build, which matters only to an `exact` run with steps left.
  void require_same_build(const fs::path& checkpoint, const Manifest& manifest,
                          const std::vector<std::string>& allowed) const;

  // The keys in which the checkpoint that was last compared differs.
  const std::vector<std::string>& changed_keys() const { return changed_keys_; }

 private:
  struct Refusal {
    std::string reasons;
    std::string flags;  // that would allow it all
  };

  std::optional<Refusal> compare(const fs::path& checkpoint, const Manifest& manifest,
                                 const std::vector<std::string>& allowed);
  Json with_later_keys(Json earlier) const;

  const Recipe& recipe_;
  std::shared_ptr<const Json> config_;  // the keys that must last; with `exact`, also those of how it is computed
  HubCommits commits_;
  std::string build_;
  InputDigests inputs_;
  std::vector<std::string> changed_keys_;
  InputDigests::Digests of_lost_model_;  // handed on from checkpoint to checkpoint
};

}  // namespace trainer
