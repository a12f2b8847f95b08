// Named, nested stretches of a device's time.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/stopwatch.h"

namespace trainer {

// From kData on, none lies within another.
enum class Span : uint8_t {
  kGlobalStep,
  kMiniBatch,
  kMicroBatch,
  kData,
  kRollout,
  kReward,
  kReference,
  kCurvature,
  kForward,
  kBackward,
  kReduction,
  kOptimizer,
  kPolyak,
  kEvaluation,
  kCheckpoint
};
inline constexpr std::array kSpanNames = {"global_step", "mini_batch", "micro_batch", "data",       "rollout",
                                          "reward",      "reference",  "curvature",   "forward",    "backward",
                                          "reduction",   "optimizer",  "polyak",      "evaluation", "checkpoint"};

struct SpanSeconds {
  std::array<double, kSpanNames.size()> values{};

  double& operator[](Span span) { return values[static_cast<size_t>(span)]; }
  double operator[](Span span) const { return values[static_cast<size_t>(span)]; }
};

class Spans {
 public:
  // Ends its span when it goes out of scope.
  class [[nodiscard]] Scope {
   public:
    Scope(const Scope&) = delete;
    ~Scope() noexcept(false);

   private:
    friend class Spans;
    Scope(Spans& spans, size_t index)
        : spans_(spans), index_(index), outer_(spans.innermost_.exchange(spans.unsettled_[index].span)) {}

    Spans& spans_;
    size_t index_;
    std::optional<Span> outer_;
  };

  // The trace keeps whole steps, for as long as it has at most `trace_limit` spans.
  Spans(std::unique_ptr<Stopwatch> stopwatch, size_t trace_limit);

  Scope open(Span span);
  template <class Work>
  decltype(auto) time(Span span, const Work& work) {
    const Scope scope = open(span);
    return work();
  }

  // The name of the span that the host is in, unless that may only be waiting for others. Any thread may ask.
  std::optional<std::string_view> computation() const {
    const Span span = innermost_.load().value_or(Span::kReduction);
    if (span == Span::kReduction || span >= Span::kEvaluation) return std::nullopt;
    return kSpanNames[static_cast<size_t>(span)];
  }

  // The seconds since the last call. All spans must have ended, and the device must just have been waited for.
  SpanSeconds settle();
  const SpanSeconds& total() const { return total_; }

  // This rank's share of a trace, and the file that all ranks' shares make, in the Chrome trace format.
  std::string trace_events(int rank) const;
  static std::string trace_file(const std::vector<std::string>& events_by_rank);

 private:
  struct Marked {
    Span span;
    size_t begin;  // numbers of the stopwatch's marks
    size_t end = 0;
  };
  struct Timed {
    Span span;
    Stopwatch::Time begin;
    Stopwatch::Time end;
  };

  std::unique_ptr<Stopwatch> stopwatch_;
  std::atomic<std::optional<Span>> innermost_;
  size_t marks_ = 0;
  std::vector<Marked> unsettled_;
  std::vector<Stopwatch::Time> times_;
  SpanSeconds total_;
  size_t trace_limit_;
  std::vector<Timed> trace_;
  Stopwatch::Time origin_ = Stopwatch::Time::clock::now();
};

}  // namespace trainer
