// Fetching one file over HTTP, and trying again.
#pragma once

#include <chrono>
#include <functional>
#include <stop_token>
#include <string>
#include <string_view>

#include "base/files.h"
#include "storage/remote/remote.h"

namespace trainer {

using ByteSink = std::function<void(std::string_view)>;

// One attempt, given up after `patience` without progress. What `sink` throws ends it and is passed on.
// Returns text that changes when the file is replaced, as far as the server tells. If S3 says that the keys have
// expired, they are read again for the next attempt.
std::string download(const Request& request, const ByteSink& sink, std::chrono::milliseconds patience,
                     const std::stop_token& stop);

// One budget of retries for all ranks and threads that fetch from a server into one cache.
//
// They take turns at a shard. If each had all its attempts, a job would need the longer to give up on a dead server,
// and press it the harder, the more ranks it has. So whoever runs out of attempts leaves a mark in the cache, and while
// that is fresh nobody tries twice. The mark is only advice, and a failure to write it is no error.
struct RetryBudget {
  bool is_spent() const;
  void spend() const;

  fs::path mark = {};             // without one, the budget is never spent
  fs::file_time_type since = {};  // an older mark is that of an earlier job, or of an earlier outage
};

// Calls `attempt` again if the server or the network fails, or it throws Damaged. The pauses double, and those of eight
// attempts add up to about `patience`. A server may ask for longer ones, up to ten times `patience` each.
void with_retries(int attempts, std::chrono::milliseconds patience, const std::stop_token& stop,
                  const RetryBudget& budget, const std::function<void()>& attempt);

// Throws InputError if that libcurl, as LIBCURL_VERSION_NUM gives it, cannot sign with these keys.
void require_signable(const S3Keys& keys, unsigned curl_version);

}  // namespace trainer
