#include "metrics/spans.h"

#include <fmt/format.h>

#include <exception>

#include "base/text.h"

namespace trainer {
namespace {

const char* name_of(Span span) { return kSpanNames[static_cast<size_t>(span)]; }

}  // namespace

Spans::Scope::~Scope() noexcept(false) {
  spans_.innermost_ = outer_;
  if (std::uncaught_exceptions() > 0) return;  // the job is ending, perhaps because of its device
  spans_.stopwatch_->mark_end();
  spans_.unsettled_[index_].end = spans_.marks_++;
}

Spans::Spans(std::unique_ptr<Stopwatch> stopwatch, size_t trace_limit)
    : stopwatch_(std::move(stopwatch)), trace_limit_(trace_limit) {
  trace_.reserve(trace_limit);
}

Spans::Scope Spans::open(Span span) {
  stopwatch_->mark_begin(name_of(span));
  unsettled_.push_back({span, marks_++});
  return {*this, unsettled_.size() - 1};
}

SpanSeconds Spans::settle() {
  times_.clear();
  stopwatch_->read(times_);
  if (trace_.size() + unsettled_.size() > trace_limit_) trace_limit_ = 0;
  SpanSeconds seconds;
  for (const auto& [span, begin, end] : unsettled_) {
    const double length = std::chrono::duration<double>(times_[end] - times_[begin]).count();
    seconds[span] += length;
    total_[span] += length;
    if (trace_limit_ > 0) trace_.push_back({span, times_[begin], times_[end]});
  }
  unsettled_.clear();
  marks_ = 0;
  return seconds;
}

std::string Spans::trace_events(int rank) const {
  using Microseconds = std::chrono::duration<double, std::micro>;
  std::string events =
      fmt::format(R"({{"name":"process_name","ph":"M","pid":{0},"tid":0,"args":{{"name":"rank {0}"}}}})", rank);
  for (const auto& [span, begin, end] : trace_) {
    events +=
        ",\n" + fmt::format(R"({{"name":"{}","ph":"X","pid":{},"tid":0,"ts":{:.3f},"dur":{:.3f}}})", name_of(span),
                            rank, Microseconds(begin - origin_).count(), Microseconds(end - begin).count());
  }
  return events;
}

std::string Spans::trace_file(const std::vector<std::string>& events_by_rank) {
  return "{\"traceEvents\":[\n" + joined(events_by_rank, ",\n") + "\n]}\n";
}

}  // namespace trainer
