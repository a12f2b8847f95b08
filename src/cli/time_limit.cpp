#include "cli/time_limit.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "base/process/wait.h"
#include "base/text.h"

namespace trainer {
namespace {

constexpr double kTenYears = 3.2e8;

struct StopRequests {
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  int time_limit_status = 0;
  fs::path stop_file;
} requests;

std::optional<double> whole_number(std::string_view text) {
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional<double>(number) : std::nullopt;
}

// MM:SS, HH:MM:SS, D-HH, D-HH:MM or D-HH:MM:SS.
std::optional<double> parse_slurm_time(std::string_view text) {
  std::vector<std::string> fields = split(text.substr(text.find('-') + 1), ':');
  const bool has_days = text.find('-') != std::string_view::npos;
  if (fields.size() > 3) return std::nullopt;
  fields.insert(has_days ? fields.end() : fields.begin(), 3 - fields.size(), "0");
  const std::optional<double> days = has_days ? whole_number(text.substr(0, text.find('-'))) : 0;
  double seconds = 0;
  for (const std::string& field : fields) {
    const std::optional<double> amount = whole_number(field);
    if (!amount || !days) return std::nullopt;
    seconds = 60 * seconds + *amount;
  }
  return 86400 * *days + seconds;
}

}  // namespace

double parse_time_limit(const std::string& text) {
  if (const std::string word = lower_case(text); word == "unlimited" || word == "infinite") return kTenYears;
  const bool is_slurms = text.find_first_of(":-") != std::string::npos;
  const std::optional<double> seconds = is_slurms ? parse_slurm_time(trimmed(text)) : parse_seconds(text);
  if (!seconds) throw InputError("--time-limit: expected a time such as 3h50m, 90s, 3:50:00 or 1-12, not {}", text);
  return std::min(*seconds, kTenYears);
}

std::optional<double> time_limit_of_job() {
  const char* text = std::getenv("SLURM_JOB_END_TIME");
  const std::optional<double> end = text != nullptr ? whole_number(text) : std::nullopt;
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const double left = end.value_or(0) - now.count();
  // A job that has outlived its end was given more time, which the variable does not follow. Slurm gives one without a
  // limit a year.
  constexpr double kNoLimit = 360 * 86400;
  if (left <= 0 || left >= kNoLimit) return std::nullopt;
  return left - std::min(std::clamp(left / 10, 60.0, 600.0), left / 2);
}

void heed_stop_requests(std::optional<double> seconds, int time_limit_status, const fs::path& output) {
  if (seconds)
    requests.deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(std::llround(1000 * *seconds));
  requests.time_limit_status = time_limit_status;
  requests.stop_file = output / "STOP";
  stop_at(requests.deadline);
  stop_on_file(requests.stop_file);
}

// Ranks count from their own start, so it may be another's time that is up.
int status_of_stop() {
  std::error_code absent;
  const bool has_limit = requests.deadline != std::chrono::steady_clock::time_point::max();
  return has_limit && !fs::exists(requests.stop_file, absent) ? requests.time_limit_status : 0;
}

}  // namespace trainer
