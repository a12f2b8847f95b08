// Fetching one file over HTTP, and trying again.
#pragma once

#include <chrono>
#include <functional>
#include <stop_token>
#include <string>
#include <string_view>

#include "storage/remote.h"

namespace trainer {

using ByteSink = std::function<void(std::string_view)>;

// One attempt, given up as Unavailable after `patience` without progress. What `sink` throws ends it and is passed on.
// Returns text that changes when the file is replaced, as far as the server tells.
std::string download(const Request& request, const ByteSink& sink, std::chrono::milliseconds patience,
                     const std::stop_token& stop);

// Calls `attempt` until it throws neither Unavailable nor Damaged. The pauses double, and those of eight attempts add
// up to about `patience`.
void with_retries(int attempts, std::chrono::milliseconds patience, const std::stop_token& stop,
                  const std::function<void()>& attempt);

}  // namespace trainer
