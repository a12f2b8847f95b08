// One budget of retries for all ranks and threads that fetch from a server into one cache.
//
// They take turns at a shard. If each had all its attempts, a job would need the longer to give up on a dead server,
// and press it the harder, the more ranks it has. So whoever runs out of attempts leaves a mark in the cache, and while
// that is fresh nobody tries twice. The mark is only advice, and a failure to write it is no error.
#pragma once

#include <chrono>
#include <filesystem>

namespace trainer {

class RetryBudget {
 public:
  using Time = std::filesystem::file_time_type;

  // A mark from before `since` is that of an earlier job. One that is older than `lasts` is that of an earlier outage.
  RetryBudget(std::filesystem::path mark, Time since, std::chrono::milliseconds lasts);

  bool is_spent() const;
  void spend() const;
  void refill() const;

 private:
  std::filesystem::path mark_;
  Time since_;
};

}  // namespace trainer
