// The steps of `trainer report`: finding the runs, summarising each, and making the page.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "report/series.h"

namespace trainer {

inline constexpr std::string_view kHistoryName = "metrics.jsonl";

struct RunFile {
  fs::path history;
  std::string name = {};  // as much of the end of its path as tells it from the other runs
  bool was_named = true;  // and not just found in a folder of runs
};

// Each path is a run's folder, its file of records, or a folder with runs somewhere in it. A run that is given twice
// counts once.
std::vector<RunFile> find_runs(const std::vector<std::string>& paths);

// What a report shows of one run. Its size does not grow with the number of steps.
struct RunSummary {
  using SeriesByField = std::map<std::string, Series>;

  struct Launch {
    int64_t step = 0;
    std::string device;
    std::string precision;
    std::optional<double> world_size;
    std::optional<double> parameters;
    std::optional<double> total_steps;
  };

  struct SpanTimes {
    Series mean;             // over the ranks
    double slowest_sum = 0;  // of the slowest rank's seconds
    bool within_step = true;
  };

  struct Sample {
    int64_t number = 0;  // among all of the run's
    int64_t step = 0;
    std::string prompt;
    std::string text;
    bool is_reply = false;
  };

  struct Completion {
    std::string text;
    std::optional<double> reward;
    std::optional<double> advantage;
    bool is_truncated = false;
  };
  struct Group {
    std::string prompt;
    std::vector<Completion> completions = {};
  };

  std::string name;
  std::vector<Launch> launches = {};
  int64_t last_step = 0;
  std::string end_reason = {};  // empty if the last launch is still going, or was killed
  SeriesByField training = {};
  std::map<std::string, SeriesByField> evaluation = {};  // by the set's name, which may be empty
  std::map<std::string, SpanTimes> spans = {};           // "other" is the part of step_s that is in no span
  std::map<std::string, std::string> settings = {};      // of its trainer.json, by keys such as "optimizer.lr"
  std::vector<Sample> samples = {};                      // spread over the run
  int64_t samples_seen = 0;
  int64_t sample_spacing = 1;
  std::map<int64_t, std::vector<Group>> rollouts = {};  // the first groups of some steps
};

// Parts of `summarise_run`. The first takes a `sample` record, and the others the run's folder.
void add_sample(std::string_view line, int64_t step, RunSummary& run);
void add_settings(const fs::path& folder, RunSummary& run);
void add_rollouts(const fs::path& folder, RunSummary& run);

// Reads a metrics.jsonl, which a run may be writing meanwhile. Errors name the file and line.
RunSummary summarise_run(const fs::path& history, std::string name);

// One HTML file that needs nothing else: the runs as JSON, and the style and scripts of report/page/ that draw them.
std::string report_page(const std::vector<RunSummary>& runs);

}  // namespace trainer
