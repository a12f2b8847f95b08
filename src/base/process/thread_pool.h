#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

namespace trainer {

// Threads that take tasks in the order in which they came. Tasks that have not begun when it ends are dropped.
template <class Result>
class ThreadPool {
 public:
  explicit ThreadPool(int count) {
    while (std::ssize(threads_) < count) threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }

  template <class Task>
  std::future<Result> submit(Task task) {
    const std::lock_guard lock(mutex_);
    arrived_.notify_one();
    return tasks_.emplace_back(std::move(task)).get_future();
  }

 private:
  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (arrived_.wait(lock, stop, [&] { return !tasks_.empty(); }) && !stop.stop_requested()) {
      std::packaged_task<Result()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::deque<std::packaged_task<Result()>> tasks_;
  std::vector<std::jthread> threads_;  // last, so that they end before what they use
};

}  // namespace trainer
