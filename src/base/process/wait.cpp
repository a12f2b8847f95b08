#include "base/process/wait.h"

#include "base/process/signals.h"

namespace trainer {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

Clock::time_point time_limit = Clock::time_point::max();
std::atomic<bool> has_seen_file = false;

// It is never destroyed, since threads may still be waiting when the process exits.
fs::path& stop_file() {
  static auto* const path = new fs::path;
  return *path;
}

}  // namespace

void stop_at(Clock::time_point deadline) { time_limit = deadline; }
void stop_on_file(const fs::path& path) { stop_file() = path; }

bool stop_is_due(bool looks_for_file) {
  if (std::error_code absent; looks_for_file && fs::exists(stop_file(), absent)) has_seen_file = true;
  return has_seen_file || Clock::now() >= time_limit;
}

void remove_stop_file() {
  std::error_code absent;
  fs::remove(stop_file(), absent);
}

void throw_if_asked_to_stop(std::string_view work) {
  if (const int signal = stop_signal()) throw Interrupted(signal, work);
  if (stop_is_due()) throw Stopped("{} came while {}", has_seen_file ? "the STOP file" : "the time limit", work);
}

void Wait::go_on() {
  ++wait_counts().here;
  const Clock::duration waited = Clock::now() - began_;
  if (waited > 2s) throw_if_asked_to_stop("waiting for " + what_);
  if (waited > 10s && !std::exchange(has_spoken_, true)) note("waiting for " + what_);
}

WaitCounts& wait_counts() {
  static WaitCounts counts;
  return counts;
}

}  // namespace trainer
