// Fetching one file over HTTP, and trying again.
#pragma once

#include <chrono>
#include <functional>
#include <stop_token>
#include <string>
#include <string_view>

#include "storage/remote/remote.h"
#include "storage/remote/retry_budget.h"

namespace trainer {

using ByteSink = std::function<void(std::string_view)>;

// One attempt, given up as Unavailable after `patience` without progress. What `sink` throws ends it and is passed on.
// Returns text that changes when the file is replaced, as far as the server tells. If S3 says that the keys have
// expired, they are read again for the next attempt.
std::string download(const Request& request, const ByteSink& sink, std::chrono::milliseconds patience,
                     const std::stop_token& stop);

// Calls `attempt` until it throws neither Unavailable nor Damaged. The pauses double, and those of eight attempts add
// up to about `patience`. A server may ask for longer ones, up to ten times `patience` each. `budget` may be null.
void with_retries(int attempts, std::chrono::milliseconds patience, const std::stop_token& stop,
                  const RetryBudget* budget, const std::function<void()>& attempt);

// Throws InputError if that libcurl, as LIBCURL_VERSION_NUM gives it, cannot sign with these keys.
void require_signable(const S3Keys& keys, unsigned curl_version);

}  // namespace trainer
