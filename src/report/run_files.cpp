#include <algorithm>

#include "base/error.h"
#include "report/report.h"

namespace trainer {
namespace {

constexpr std::string_view kHistoryName = "metrics.jsonl";

fs::path history_at(const fs::path& given) {
  std::error_code error;
  const bool is_folder = fs::is_directory(given, error);
  if (error) throw InputError("cannot read {}: {}", given.string(), error.message());
  if (!is_folder) return given;
  fs::path history = given / kHistoryName;
  if (!fs::exists(history, error) && !error) {
    throw InputError("{} has no {}; give the folder that a config names as its output", given.string(), kHistoryName);
  }
  return history;
}

// The run's folder, unless the file was given a name of its own.
fs::path place_of(const RunFile& run) {
  const fs::path path = fs::absolute(run.history).lexically_normal();
  return path.filename() == kHistoryName ? path.parent_path() : path;
}

std::string shortest_distinct_ending(const fs::path& place, const std::vector<fs::path>& all) {
  const auto is_shared = [&](const std::string& ending) {
    return std::ranges::any_of(
        all, [&](const fs::path& other) { return other != place && other.native().ends_with("/" + ending); });
  };
  fs::path ending = place.filename();
  for (fs::path rest = place.parent_path(); is_shared(ending); rest = rest.parent_path()) {
    if (!rest.has_filename()) return place;
    ending = rest.filename() / ending;
  }
  return ending;
}

}  // namespace

std::vector<RunFile> find_runs(const std::vector<std::string>& paths) {
  std::vector<RunFile> runs;
  std::vector<fs::path> places;
  for (const std::string& path : paths) {
    const fs::path history = history_at(path);
    std::error_code unreadable;  // which reading it reports
    const auto is_same = [&](const RunFile& run) { return fs::equivalent(run.history, history, unreadable); };
    if (std::ranges::none_of(runs, is_same)) places.push_back(place_of(runs.emplace_back(RunFile{history})));
  }
  for (size_t index = 0; index < runs.size(); ++index)
    runs[index].name = shortest_distinct_ending(places[index], places);
  return runs;
}

}  // namespace trainer
