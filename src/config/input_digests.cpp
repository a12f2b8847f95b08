#include "config/input_digests.h"

#include <nlohmann/json.hpp>

#include "base/dealing.h"
#include "base/error.h"
#include "base/process/signals.h"
#include "base/progress.h"
#include "model/weight_files.h"

namespace trainer {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kByDates = "dates ";
constexpr int64_t kSmallestRemembered = 1 << 20;
constexpr size_t kDigestLength = 16;

std::string by_dates(const UnhashedData& content) {
  Hasher hasher;
  for (const WatchedFile& file : content.files) file.stamp(hasher);
  return fmt::format("{}{}", kByDates, hasher.digest());
}

UnhashedData files_in(const fs::path& folder) {
  UnhashedData model{.files = {WatchedFile(folder / "config.json")}};
  for (const fs::path& path : list_weight_files(folder)) model.files.emplace_back(path);
  return model;
}

UnhashedData files_of_model(const ModelOptions& options, bool trains_adapter) {
  UnhashedData model = files_in(fs::canonical(*options.from));  // a run that is still going moves its `latest`
  if (!options.adapter || trains_adapter) return model;
  // The adapter was merged, and so is a part of the model that the run started from.
  for (const fs::path& path : list_weight_files(*options.adapter->from)) model.files.emplace_back(path);
  return model;
}

}  // namespace

InputDigests::InputDigests(const Recipe& recipe, Job& job) : job_(job), memory_(recipe.config.data.cache / "digests") {
  if (const ModelOptions& model = recipe.config.model; model.from && !model.lost)
    add("model.from", {files_of_model(model, recipe.model.adapter.has_value())});
  if (recipe.teacher)
    at_place("objective.teacher", [&] { add("objective.teacher", {files_in(recipe.teacher->folder)}); });
  std::vector<UnhashedData> parts;
  for (const Samples& source : recipe.corpus.train.sources()) source.rows().add_unhashed(parts);
  add("data.train", std::move(parts));

  Dealer dealer(job.size());
  for (const Input& input : inputs_) {
    for (size_t file = 0; file < input.content.files.size(); ++file) {
      if (dealer.deal(static_cast<double>(input.content.files[file].size())) == job.rank())
        tasks_.push_back({&input, file});
    }
  }
  if (!tasks_.empty()) worker_ = start_background_thread([this](const std::stop_token& stop) { work(stop); });
}

bool InputDigests::records_model(const Digests& recorded, const ModelOptions& options) {
  const auto entry = recorded.find("model.from 0");
  if (entry == recorded.end()) return true;
  const UnhashedData model = files_of_model(options, /*trains_adapter=*/false);
  if (entry->second.starts_with(kByDates)) return entry->second == by_dates(model);
  Hasher hasher;
  for (const WatchedFile& file : model.files) hasher.add(digest_of_file(file.path()));
  return entry->second == hasher.add(model.version).digest();
}

void InputDigests::add(const std::string& key, std::vector<UnhashedData> parts) {
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string form = parts[i].form.empty() ? "" : " as " + Hasher().add(parts[i].form).digest();
    inputs_.push_back({key, fmt::format("{} {}{}", key, i, form), std::move(parts[i])});
  }
}

void InputDigests::work(const std::stop_token& stop) {
  for (Task& task : tasks_) {
    if (stop.stop_requested()) return;
    try {
      task.digest = digest_of(task.input->content.files[task.file], stop);
    } catch (const std::exception&) {
      // Its dates stand in for it, and whoever reads it for the run says what is wrong.
    }
    ++tasks_done_;
  }
}

std::string InputDigests::digest_of(const WatchedFile& file, const std::stop_token& stop) {
  Hasher hasher;
  file.stamp(hasher);
  const std::string stamp = hasher.digest();
  const fs::path note = memory_ / Hasher().add(fs::weakly_canonical(file.path()).native()).digest();
  const bool remembers = file.size() >= kSmallestRemembered && make_private_folder(memory_);
  if (remembers && fs::exists(note)) {
    if (const std::string text = read_file(note); text.size() == 2 * kDigestLength && text.starts_with(stamp)) {
      bytes_done_ += file.size();
      return text.substr(kDigestLength);
    }
  }
  std::string digest = digest_of_file(file.path(), [&](int64_t bytes) {
    if (stop.stop_requested()) throw Error("the run has ended");
    bytes_done_ += bytes;
  });
  file.require_unchanged();
  try {
    if (remembers) File::create_private(note).write(stamp + digest);
  } catch (const Error&) {
    // Then the next launch reads it again.
  }
  return digest;
}

InputDigests::Digests InputDigests::gather() {
  const auto name_of = [](const Input& input, size_t file) { return fmt::format("{} {}", input.name, file); };
  Digests of_files;
  for (const Task& task : std::span(tasks_).first(tasks_done_)) {
    if (!task.digest.empty()) of_files[name_of(*task.input, task.file)] = task.digest;
  }
  // Not `Json`, whose objects are searched key by key.
  for (const std::string& share : job_.all_gather(nlohmann::json(of_files).dump()))
    of_files.merge(nlohmann::json::parse(share).get<Digests>());

  Digests digests;
  for (const Input& input : inputs_) {
    Hasher hasher;
    size_t file = 0;
    for (; file < input.content.files.size() && of_files.contains(name_of(input, file)); ++file)
      hasher.add(of_files[name_of(input, file)]);
    digests[input.name] =
        file < input.content.files.size() ? by_dates(input.content) : hasher.add(input.content.version).digest();
  }
  return digests;
}

InputDigests::Digests InputDigests::record() {
  while (tasks_done_ < tasks_.size() && std::chrono::steady_clock::now() < began_ + 10s && stop_signal() == 0)
    std::this_thread::sleep_for(1ms);
  return gather();
}

std::set<std::string> InputDigests::changed_since(const Digests& recorded) {
  const auto was_hashed = [&](const Input& input) {
    return recorded.contains(input.name) && !recorded.at(input.name).starts_with(kByDates);
  };
  size_t needed = tasks_.size();
  while (needed > 0 && !was_hashed(*tasks_[needed - 1].input)) --needed;
  int64_t bytes = 0;
  for (const Task& task : std::span(tasks_).first(needed)) bytes += task.input->content.files[task.file].size();
  ProgressReport progress("comparing the model and the data with the checkpoint's", bytes);
  for (; tasks_done_ < needed; std::this_thread::sleep_for(1ms))
    job_.rank() == 0 ? progress.reach(bytes_done_) : progress.heed_signal();

  const Digests now = gather();
  std::set<std::string> keys;
  for (const Input& input : inputs_) {
    if (job_.rank() != 0 || !recorded.contains(input.name)) continue;
    if (recorded.at(input.name) != (was_hashed(input) ? now.at(input.name) : by_dates(input.content)))
      keys.insert(input.key);
  }
  return keys;
}

}  // namespace trainer
