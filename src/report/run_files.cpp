#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "report/report.h"

namespace trainer {
namespace {

// A run's own subfolders hold only its earlier starts. The depth also ends a loop of links.
void find_below(const fs::path& folder, int depth, std::vector<RunFile>& runs) {
  constexpr int kDeepest = 4;
  std::error_code unreadable;
  std::vector<fs::path> folders;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    if (entry.is_directory(unreadable) && !entry.path().filename().native().starts_with('.')) folders.push_back(entry);
  }
  std::ranges::sort(
      folders, [](const fs::path& one, const fs::path& other) { return ::strverscmp(one.c_str(), other.c_str()) < 0; });
  for (const fs::path& each : folders) {
    if (fs::is_regular_file(each / kHistoryName, unreadable)) {
      runs.push_back({.history = each / kHistoryName, .was_named = false});
    } else if (depth < kDeepest) {
      find_below(each, depth + 1, runs);
    }
  }
}

std::vector<RunFile> runs_at(const fs::path& given) {
  std::error_code error;
  const bool is_folder = fs::is_directory(given, error);
  if (error) throw InputError("cannot read {}: {}", given.string(), error.message());
  if (!is_folder) return {{given}};
  if (fs::exists(given / kHistoryName, error) || error) return {{given / kHistoryName}};
  std::vector<RunFile> runs;
  find_below(given, 1, runs);
  if (runs.empty()) {
    throw InputError("{} has no {}; give the folder that a config names as its output, or one that holds such folders",
                     given.string(), kHistoryName);
  }
  return runs;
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
    for (const RunFile& found : runs_at(path)) {
      std::error_code unreadable;  // which reading it reports
      const auto is_same = [&](const RunFile& run) { return fs::equivalent(run.history, found.history, unreadable); };
      if (std::ranges::none_of(runs, is_same)) places.push_back(place_of(runs.emplace_back(found)));
    }
  }
  for (size_t index = 0; index < runs.size(); ++index)
    runs[index].name = shortest_distinct_ending(places[index], places);
  return runs;
}

}  // namespace trainer
