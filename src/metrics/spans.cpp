#include "metrics/spans.h"

#include <fmt/core.h>

#include "base/text.h"

namespace trainer {

Spans::Scope::~Scope() {
  if (spans_ != nullptr) spans_->spans_[index_].end_ns = spans_->now_ns();
}

Spans::Spans(size_t limit) : limit_(limit) { spans_.reserve(limit); }

Spans::Scope Spans::open(const char* name) {
  if (spans_.size() == limit_) return {nullptr, 0};
  const int64_t now = now_ns();
  spans_.push_back({name, now, now});
  return {this, spans_.size() - 1};
}

int64_t Spans::now_ns() const { return std::chrono::nanoseconds(std::chrono::steady_clock::now() - origin_).count(); }

std::string Spans::trace_events(int rank) const {
  std::vector<std::string> events;
  events.reserve(spans_.size());
  for (const Span& span : spans_) {
    events.push_back(fmt::format(R"({{"name":"{}","ph":"X","pid":{},"tid":0,"ts":{:.3f},"dur":{:.3f}}})", span.name,
                                 rank, static_cast<double>(span.begin_ns) / 1e3,
                                 static_cast<double>(span.end_ns - span.begin_ns) / 1e3));
  }
  return joined(events, ",\n");
}

std::string Spans::trace_file(std::vector<std::string> events_by_rank) {
  std::erase(events_by_rank, "");
  return "{\"traceEvents\":[\n" + joined(events_by_rank, ",\n") + "\n]}\n";
}

}  // namespace trainer
