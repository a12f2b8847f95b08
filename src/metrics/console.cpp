#include "metrics/console.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <future>

#include "base/process/signals.h"
#include "base/process/wait.h"

namespace trainer {
namespace {

bool has_room(int descriptor, int milliseconds) {
  pollfd output{descriptor, POLLOUT, 0};
  return ::poll(&output, 1, milliseconds) > 0;
}

// Not through stdio, whose lock the exit would wait for.
std::error_code write_all(std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = ::write(STDOUT_FILENO, text.data(), text.size());
    if (count < 0 && errno == EAGAIN && has_room(STDOUT_FILENO, /*milliseconds=*/-1)) continue;
    if (count < 0 && errno != EINTR) return {errno, std::generic_category()};
    if (count > 0) text.remove_prefix(count);
  }
  return {};
}

}  // namespace

// On a thread that can be left behind, since no call tells how much a terminal will take without blocking.
void Console::print(std::string text) {
  if (error_ || is_abandoned_) return;
  // A file, or a pipe that has room, takes this much at once. Starting a thread would slow a small model's steps.
  if (text.size() <= PIPE_BUF && ::isatty(STDOUT_FILENO) == 0 && has_room(STDOUT_FILENO, 0)) {
    error_ = write_all(text);
    return;
  }
  std::packaged_task<std::error_code()> task([text = std::move(text)] { return write_all(text); });
  std::future<std::error_code> written = task.get_future();
  start_background_thread(std::move(task)).detach();
  for (int ticks = 1; written.wait_for(std::chrono::milliseconds(200)) != std::future_status::ready; ++ticks) {
    if (ticks == 50 && has_room(STDERR_FILENO, 0)) note("waiting for the reader of standard output");
    ++wait_counts().here;
    is_abandoned_ = stop_signal() != 0 || stop_is_due();
    if (is_abandoned_) return;
  }
  error_ = written.get();
}

}  // namespace trainer
