#include "kernels/stopwatch.h"

#include <nvtx3/nvToolsExt.h>

#include "kernels/cuda/launchers.h"

namespace trainer::cuda {
namespace {

class EventStopwatch final : public Stopwatch {
 public:
  explicit EventStopwatch(Stream& stream) : stream_(stream) {}

  void mark_begin(const char* name) override {
    nvtxRangePushA(name);
    record();
  }

  void mark_end() override {
    record();
    nvtxRangePop();
  }

  // Events tell only the time between them. The host has just waited for the last, so that one was reached now.
  void read(std::vector<Time>& times) override {
    const Time now = Time::clock::now();
    for (size_t i = 0; i < recorded_; ++i) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events_[i].get(), events_[recorded_ - 1].get()),
            "cudaEventElapsedTime");
      times.push_back(now -
                      std::chrono::round<Time::duration>(std::chrono::duration<double, std::milli>(milliseconds)));
    }
    recorded_ = 0;
  }

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  };

  void record() {
    stream_.select_device();
    if (recorded_ == events_.size()) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreateWithFlags");
      events_.emplace_back(event);
    }
    check(cudaEventRecord(events_[recorded_++].get(), stream_.handle()), "cudaEventRecord");
  }

  Stream& stream_;
  std::vector<std::unique_ptr<CUevent_st, Destroy>> events_;
  size_t recorded_ = 0;
};

}  // namespace

std::unique_ptr<Stopwatch> make_stopwatch(Stream& stream) { return std::make_unique<EventStopwatch>(stream); }

}  // namespace trainer::cuda
