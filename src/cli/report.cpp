#include "report/report.h"
#include "base/printable.h"
#include "cli/commands.h"

namespace trainer {
namespace {

fs::path default_destination(const std::vector<std::string>& given, const std::vector<RunFile>& runs) {
  if (given.size() == 1 && fs::is_directory(given.front())) return fs::path(given.front()) / "report.html";
  return (runs.size() == 1 ? runs.front().history.parent_path() : fs::path()) / "report.html";
}

void check_destination(const fs::path& out, const std::vector<RunFile>& runs) {
  std::error_code absent;
  if (out.empty()) throw InputError("--out: expected the name of a file");
  if (fs::is_directory(out, absent)) throw InputError("{} is a folder; --out takes the name of a file", out.string());
  if (out.has_parent_path() && !fs::is_directory(out.parent_path(), absent)) {
    throw InputError("--out: there is no folder {}", out.parent_path().string());
  }
  for (const RunFile& run : runs) {
    if (fs::equivalent(out, run.history, absent)) {
      throw InputError("writing {} would overwrite the records of {}; give another --out", out.string(), run.name);
    }
  }
}

}  // namespace

void report_command(const ReportArguments& arguments) {
  const std::vector<RunFile> runs = find_runs(arguments.runs);
  const fs::path out = arguments.out ? fs::path(*arguments.out) : default_destination(arguments.runs, runs);
  check_destination(out, runs);

  std::vector<RunSummary> summaries;
  summaries.reserve(runs.size());
  for (const RunFile& run : runs) {
    try {
      summaries.push_back(summarise_run(run.history, run.name));
    } catch (const InputError& error) {
      // One run that has only just begun, or another program's records, must not cost the report of a whole sweep.
      if (run.was_named || (summaries.empty() && &run == &runs.back())) throw;
      note(fmt::format("{} is left out: {}", run.name, error.what()));
    }
  }
  write_file(out, report_page(summaries));
  fmt::print("wrote {}\n", printable(out.string()));
}

}  // namespace trainer
