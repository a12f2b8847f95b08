#include "kernels/stopwatch.h"

#include "kernels/cpu/kernels.h"

namespace trainer::cpu {
namespace {

class HostStopwatch final : public Stopwatch {
 public:
  void mark_begin(const char* /*name*/) override { mark_end(); }
  void mark_end() override { marks_.push_back(Time::clock::now()); }
  void read(std::vector<Time>& times) override {
    times.insert(times.end(), marks_.begin(), marks_.end());
    marks_.clear();
  }

 private:
  std::vector<Time> marks_;
};

}  // namespace

std::unique_ptr<Stopwatch> make_stopwatch() { return std::make_unique<HostStopwatch>(); }

}  // namespace trainer::cpu
