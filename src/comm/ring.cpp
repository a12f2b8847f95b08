#include <condition_variable>
#include <deque>
#include <mutex>

#include "base/error.h"
#include "base/process/signals.h"
#include "comm/control/channel.h"
#include "comm/transports.h"

namespace trainer {
namespace {

template <class T>
void add_to(void* sums, const void* terms, int64_t bytes) {
  T* __restrict to = static_cast<T*>(sums);
  const T* __restrict from = static_cast<const T*>(terms);
  for (size_t i = 0; i < bytes / sizeof(T); ++i) to[i] += from[i];
}

struct Collective {
  Tensor tensor;
  bool sums = false;     // first each rank gets the sum of its part
  bool gathers = false;  // then each rank's part goes to all
};

class RingCommunicator final : public Communicator {
 public:
  RingCommunicator(Channel& channel, const Grouping& grouping, std::unique_ptr<Neighbours> neighbours)
      : channel_(channel),
        index_(grouping.index_of(channel.placement().rank)),
        size_(grouping.size),
        neighbours_(std::move(neighbours)),
        worker_(start_background_thread([this](const std::stop_token& stop) { work(stop); })) {}

  // When an exception is on its way to ending the job, the other ranks may never join what is queued.
  ~RingCommunicator() override {
    if (std::uncaught_exceptions() == 0) wait_for(started_);
    worker_.request_stop();
    neighbours_->interrupt();
    worker_.join();
    if (finished_ < started_) neighbours_->sever();
  }

  Ticket all_reduce(const Tensor& tensor) override {
    require_summable(tensor);
    return enqueue({tensor, /*sums=*/true, /*gathers=*/true});
  }

  Ticket reduce_scatter(const Tensor& tensor) override {
    require_summable(tensor);
    require_equal_parts(tensor, size_);
    return enqueue({tensor, /*sums=*/true, /*gathers=*/false});
  }

  Ticket all_gather(const Tensor& tensor) override {
    require_equal_parts(tensor, size_);
    return enqueue({tensor, /*sums=*/false, /*gathers=*/true});
  }

 private:
  void wait_for(uint64_t number) override {
    std::unique_lock lock(mutex_);
    progressed_.wait(lock, [&] { return finished_ >= number; });
  }

  // The CPU back end has done its work when its calls return, so a collective can start at once.
  Ticket enqueue(const Collective& collective) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(collective);
    queued_.notify_one();
    return {*this, ++started_};
  }

  // A part's terms are always added in the same order.
  void run(const Collective& collective) {
    const Tensor& tensor = collective.tensor;
    if (tensor.size() == 0) return;
    const auto part_behind = [&](int distance) {
      const int owner = (index_ + size_ - distance) % size_;
      const int64_t first = tensor.size() * owner / size_;
      const int64_t end = tensor.size() * (owner + 1) / size_;
      return ByteRange{first * size_of(tensor.dtype), (end - first) * size_of(tensor.dtype)};
    };
    for (int hop = 1; collective.sums && hop < size_; ++hop) {
      neighbours_->pass_on(tensor, part_behind(hop), part_behind(hop + 1), /*add=*/true);
    }
    for (int hop = 0; collective.gathers && hop < size_ - 1; ++hop) {
      neighbours_->pass_on(tensor, part_behind(hop), part_behind(hop + 1), /*add=*/false);
    }
  }

  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (queued_.wait(lock, stop, [&] { return !queue_.empty(); })) {
      const Collective next = queue_.front();
      queue_.pop_front();
      lock.unlock();
      try {
        run(next);
      } catch (const std::exception& error) {
        if (stop.stop_requested()) return;
        channel_.fail(Blame::kSymptom, kExitFailure, fmt::format("a collective failed: {}", error.what()));
      }
      lock.lock();
      ++finished_;
      progressed_.notify_one();
    }
  }

  Channel& channel_;
  int index_;
  int size_;
  std::unique_ptr<Neighbours> neighbours_;

  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::condition_variable progressed_;
  std::deque<Collective> queue_;
  uint64_t started_ = 0;
  uint64_t finished_ = 0;
  std::jthread worker_;
};

}  // namespace

// Integers are added without sign, so that a sum may wrap.
void add_terms(DType dtype, void* sums, const void* terms, int64_t bytes) {
  dtype == DType::kF32 ? add_to<float>(sums, terms, bytes) : add_to<uint64_t>(sums, terms, bytes);
}

std::unique_ptr<Communicator> ring_communicator(Channel& channel, const Grouping& grouping,
                                                std::unique_ptr<Neighbours> neighbours) {
  return std::make_unique<RingCommunicator>(channel, grouping, std::move(neighbours));
}

}  // namespace trainer
