#include "storage/remote/retry_budget.h"

#include <algorithm>
#include <fstream>

namespace trainer {

RetryBudget::RetryBudget(std::filesystem::path mark, Time since, std::chrono::milliseconds lasts)
    : mark_(std::move(mark)), since_(std::max<Time>(since, Time::clock::now() - lasts)) {}

bool RetryBudget::is_spent() const {
  std::error_code missing;
  const Time marked = std::filesystem::last_write_time(mark_, missing);
  return !missing && marked >= since_;
}

void RetryBudget::spend() const {
  std::ofstream(mark_).close();
  // A file server would date it by its own clock.
  std::error_code ignored;
  std::filesystem::last_write_time(mark_, Time::clock::now(), ignored);
}

void RetryBudget::refill() const {
  std::error_code ignored;
  std::filesystem::remove(mark_, ignored);
}

}  // namespace trainer
