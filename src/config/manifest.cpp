#include "config/manifest.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/hash.h"
#include "base/json_tree.h"
#include "base/pointer_file.h"
#include "base/watched_file.h"
#include "config/migrations.h"
#include "config/model_folder.h"

namespace trainer {
namespace {

constexpr std::string_view kFolderPrefix = "step-";

std::string checksum_of(const Json& fields) { return Hasher().add(to_text(fields)).digest(); }

// Nothing unless the file is as it was written.
std::optional<Json> checked_fields(const std::string& text) {
  Json fields = json_or_null(text);
  if (!fields.contains("checksum")) return std::nullopt;
  const Json checksum = fields["checksum"];
  fields.erase("checksum");
  return checksum == checksum_of(fields) ? std::optional<Json>(std::in_place, std::move(fields)) : std::nullopt;
}

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Batching, first_step, global, mini, keep_tail, iterations)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BranchPoint, path, given, digest)

std::string Manifest::to_text() const {
  const Clock& clock = progress.clock;
  Json fields = {{"format_version", kFormatVersion},
                 {"step", clock.step},
                 {"updates", clock.updates},
                 {"skipped", clock.skipped},
                 {"samples", clock.counts.samples},
                 {"tokens", clock.counts.tokens},
                 {"targets", clock.counts.targets},
                 {"optimizer_steps", progress.counters.changes},
                 {"polyak_weight", progress.counters.average_weight},
                 {"evaluation_owed", progress.evaluation_owed},
                 {"notebook", progress.notebook},
                 {"best_step", progress.best_step},
                 {"final", progress.is_final},
                 {"keep", keep},
                 {"lr", lr ? Json(*lr) : Json()},
                 {"batching", nlohmann::json(batching)},
                 {"build", build},
                 {"config", *identity},
                 {"inputs", inputs},
                 {"commits", commits},
                 {"files", checksums}};
  if (branch) fields["branch"] = nlohmann::json(*branch);
  if (is_milestone) fields["milestone"] = true;
  const std::string checksum = checksum_of(fields);
  fields["checksum"] = checksum;
  return trainer::to_text(fields, 2) + "\n";
}

std::optional<Manifest> Manifest::read(const fs::path& checkpoint) {
  if (!fs::exists(checkpoint / kFileName)) return std::nullopt;
  std::optional<Json> checked = checked_fields(read_file(checkpoint / kFileName));
  if (!checked) return std::nullopt;
  Json& fields = *checked;
  if (fields["format_version"] != 1 && fields["format_version"] != kFormatVersion) {
    throw InputError("{} has format version {}, and this trainer reads only up to {}; use a newer one",
                     checkpoint.string(), quote(fields["format_version"]), kFormatVersion);
  }
  upgrade_fields(fields);
  const std::optional<double> lr =
      fields.value("lr", Json()).is_number() ? std::optional(fields["lr"].get<double>()) : std::nullopt;
  const Clock clock{
      fields["step"], fields["updates"], fields["skipped"], {fields["samples"], fields["tokens"], fields["targets"]}};
  return Manifest{
      fields["format_version"],
      {clock,
       {fields["optimizer_steps"], fields["polyak_weight"]},
       fields["evaluation_owed"],
       fields.value("notebook", Notebook{}),
       fields.value("best_step", int64_t{0}),
       fields.value("final", false)},
      lr,
      nlohmann::json(fields["batching"]).get<std::vector<Batching>>(),
      fields["build"],
      std::make_shared<Json>(fields["config"]),
      fields["inputs"],
      fields["files"],
      fields.value("keep", int64_t{0}),
      fields.value("commits", HubCommits{}),
      fields.contains("branch") ? std::optional(nlohmann::json(fields["branch"]).get<BranchPoint>()) : std::nullopt,
      fields.value("milestone", false)};
}

fs::path checkpoint_of(const fs::path& model) {
  const fs::path folder = fs::canonical(model);
  return folder.filename() == kPolyakFolder ? folder.parent_path() : folder;
}

void verify_weights(const fs::path& model, int rank, int ranks) {
  const fs::path folder = fs::canonical(model);
  const fs::path checkpoint = checkpoint_of(folder);
  const fs::path manifest = checkpoint / Manifest::kFileName;
  if (!fs::is_regular_file(manifest)) return;
  const std::string text = read_file(manifest);
  if (text.find("\"polyak_weight\"") == std::string::npos) return;  // people call their configs so too
  const auto refuse = [&](const fs::path& path) {
    throw InputError(
        "{} is damaged: it is not as the checkpoint was written. Copy it again; or if you changed it, remove {}",
        path.string(), manifest.string());
  };
  const std::optional<Json> fields = checked_fields(text);
  if (!fields) refuse(manifest);
  int turn = 0;
  for (const fs::path& path : list_weight_files(folder)) {
    if (turn++ % ranks != rank) continue;
    if (digest_of_file(path) != fields->at("files").value(path.lexically_relative(checkpoint).string(), ""))
      refuse(path);
  }
}

fs::path checkpoint_path(const fs::path& output, int64_t step) {
  return output / fmt::format("{}{}", kFolderPrefix, step);
}

std::vector<int64_t> list_checkpoints(const fs::path& output) {
  std::vector<int64_t> steps;
  for (const fs::directory_entry& entry : fs::directory_iterator(output)) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    if (name.starts_with(kFolderPrefix)) std::from_chars(&name[kFolderPrefix.size()], name.data() + name.size(), step);
    if (step > 0 && checkpoint_path(output, step).filename() == name) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

std::optional<fs::path> newest_checkpoint(const fs::path& output) {
  if (std::error_code absent; !fs::is_directory(output, absent)) return std::nullopt;
  for (const int64_t step : list_checkpoints(output)) {
    fs::path checkpoint = checkpoint_path(output, step);
    if (holds_model(checkpoint) && Manifest::read(checkpoint)) return checkpoint;
  }
  return std::nullopt;
}

void link_checkpoints(const fs::path& output, const Progress& progress) {
  point_at(output / "latest", checkpoint_path(output, progress.clock.step).filename());
  if (const fs::path best = checkpoint_path(output, progress.best_step); fs::exists(best))
    point_at(output / "best", best.filename());
}

}  // namespace trainer
