#include "storage/mds/prefetcher.h"

#include <algorithm>
#include <chrono>

namespace trainer {

void Prefetcher::replace_list(std::span<const int64_t> shards) {
  constexpr size_t kThreads = 4;  // one connection rarely fills the line, and many would slow the most urgent shard
  // A run may go through more data sets than it can have threads. These end once the mutex is free.
  std::vector<std::jthread> idle;
  const std::scoped_lock lock(mutex_);
  if (shards.empty() && under_way_ == 0) idle.swap(threads_);
  for (std::jthread& thread : idle) thread.request_stop();
  list_.assign(shards.begin(), shards.end());
  ++replacements_;
  while (threads_.size() < std::min(kThreads, shards.size())) {
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
  list_replaced_.notify_all();
}

void Prefetcher::work(const std::stop_token& stop) {
  constexpr std::chrono::seconds kPause{1};
  std::unique_lock lock(mutex_);
  while (list_replaced_.wait(lock, stop, [this] { return !list_.empty(); }) && !stop.stop_requested()) {
    const int64_t shard = list_.front();
    list_.pop_front();
    ++under_way_;
    const auto is_outdated = [this, seen = replacements_] { return replacements_ != seen; };
    for (bool done = false; !done && !stop.stop_requested();) {
      lock.unlock();
      done = fetch_(shard, stop);
      lock.lock();
      done = done || list_replaced_.wait_for(lock, stop, kPause, is_outdated);
    }
    --under_way_;
  }
}

}  // namespace trainer
