// The steps of `trainer report`: finding the runs, summarising each, and making the page.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "report/series.h"

namespace trainer {

struct RunFile {
  fs::path history;
  std::string name = {};  // as much of the end of its path as tells it from the other runs
};

// Each path is a run's folder or its file of records. A run that is given twice counts once.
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

  std::string name;
  std::vector<Launch> launches = {};
  int64_t last_step = 0;
  std::string end_reason = {};  // empty if the last launch is still going, or was killed
  SeriesByField training = {};
  std::map<std::string, SeriesByField> evaluation = {};  // by the set's name, which may be empty
  std::map<std::string, SpanTimes> spans = {};           // "other" is the part of step_s that is in no span
};

// Reads a metrics.jsonl, which a run may be writing meanwhile. Errors name the file and line.
RunSummary summarise_run(const fs::path& history, std::string name);

// One HTML file that needs nothing else: the runs as JSON, and the style and scripts of report/page/ that draw them.
std::string report_page(const std::vector<RunSummary>& runs);

}  // namespace trainer
