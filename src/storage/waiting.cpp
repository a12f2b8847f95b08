#include "storage/waiting.h"

#include <condition_variable>
#include <mutex>

#include "base/error.h"

namespace trainer {

void throw_if_stopped(const std::stop_token& stop) {
  if (stop.stop_requested()) throw Error("reading the data was cancelled");
}

void wait_for(std::chrono::milliseconds time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
  throw_if_stopped(stop);
}

}  // namespace trainer
