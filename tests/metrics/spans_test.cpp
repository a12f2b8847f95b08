#include <nlohmann/json.hpp>

#include "metrics/rank_timings.h"
#include "metrics/table.h"
#include "tests/support/catch.h"

namespace trainer {
namespace {

// Each mark comes a second after the one before.
class Metronome final : public Stopwatch {
 public:
  void mark_begin(const char* /*name*/) override { ++unread_; }
  void mark_end() override { ++unread_; }
  void read(std::vector<Time>& times) override {
    for (; unread_ > 0; --unread_) times.push_back(last_ += std::chrono::seconds(1));
  }

 private:
  int unread_ = 0;
  Time last_;
};

std::string rank_that_took(double data, double forward, double reduction) {
  SpanSeconds seconds;
  seconds[Span::kGlobalStep] = data + forward + reduction;
  seconds[Span::kData] = data;
  seconds[Span::kForward] = forward;
  seconds[Span::kReduction] = reduction;
  return RankTimings::entry(seconds);
}

TEST_CASE("spans add up, and the trace keeps whole steps up to its limit") {
  Spans spans(std::make_unique<Metronome>(), 8);
  for (int step = 0; step < 4; ++step) {
    spans.time(Span::kGlobalStep, [&] {
      for (int micro = 0; micro < 2; ++micro) spans.time(Span::kForward, [] {});
    });
    const SpanSeconds seconds = spans.settle();
    CHECK(seconds[Span::kGlobalStep] == 5);
    CHECK(seconds[Span::kForward] == 2);
  }
  CHECK(spans.total()[Span::kForward] == 8);
  const Json trace = Json::parse(Spans::trace_file({spans.trace_events(0)}));
  CHECK(trace["traceEvents"].size() == 1 + 2 * 3);  // the rank's name, and two steps
}

TEST_CASE("a time sheet names a straggler or a starved loader, and only then") {
  const RankTimings even({rank_that_took(1, 90, 9), rank_that_took(1, 94, 5)});
  CHECK(even.fields()["forward"] == Json{{"mean", 92}, {"max", 94}});
  CHECK_FALSE(even.fields().contains("backward"));
  CHECK_FALSE(even.straggler());
  CHECK_FALSE(even.starved());

  const RankTimings uneven({rank_that_took(1, 70, 29), rank_that_took(1, 98, 1), rank_that_took(25, 70, 5)});
  CHECK(uneven.straggler() == 1);
  CHECK(uneven.starved() == 2);
  const Json end = {{"event", "end"},           {"step", 1},      {"reason", "finished"}, {"seconds", uneven.seconds()},
                    {"spans", uneven.fields()}, {"straggler", 1}, {"starved", 2}};
  const std::string text = Table({}, /*on_terminal=*/false).render(end);
  for (const char* part : {"forward 79%, reduction 12%, data 9%", "waited for rank 1", "starved rank 2"}) {
    CHECK(text.find(part) != std::string::npos);
  }
}

}  // namespace
}  // namespace trainer
