#include "metrics/rank_timings.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

namespace trainer {
namespace {

double to_microseconds(double seconds) { return std::round(seconds * 1e6) / 1e6; }

// The other spans hold collectives, in which a quick rank waits for a slow one.
double own_work(const SpanSeconds& seconds) {
  return seconds[Span::kForward] + seconds[Span::kBackward] + seconds[Span::kRollout] + seconds[Span::kReward] +
         seconds[Span::kReference];
}

}  // namespace

std::string RankTimings::entry(const SpanSeconds& seconds) {
  return {reinterpret_cast<const char*>(seconds.values.data()), sizeof seconds.values};
}

RankTimings::RankTimings(const std::vector<std::string>& entries) {
  for (const std::string& entry : entries) {
    std::memcpy(ranks_.emplace_back().values.data(), entry.data(), std::min(entry.size(), sizeof(SpanSeconds)));
  }
}

double RankTimings::mean(Span span) const {
  double mean = 0;
  for (const SpanSeconds& rank : ranks_) mean += rank[span] / static_cast<double>(ranks_.size());
  return mean;
}

Json RankTimings::fields() const {
  Json fields = Json::object();
  for (auto index = static_cast<size_t>(Span::kData); index < kSpanNames.size(); ++index) {
    double most = 0;
    for (const SpanSeconds& rank : ranks_) most = std::max(most, rank.values[index]);
    if (most == 0) continue;
    fields[kSpanNames[index]] = {{"mean", to_microseconds(mean(static_cast<Span>(index)))},
                                 {"max", to_microseconds(most)}};
  }
  return fields;
}

double RankTimings::seconds() const {
  return to_microseconds(mean(Span::kGlobalStep) + mean(Span::kEvaluation) + mean(Span::kCheckpoint));
}

// Less than a second says more about starting up than about the run.
bool RankTimings::matters(double seconds) const { return seconds > std::max(1.0, mean(Span::kGlobalStep) / 10); }

std::optional<int> RankTimings::straggler() const {
  if (ranks_.size() < 2) return std::nullopt;
  const auto slowest = std::ranges::max_element(ranks_, {}, own_work);
  double lead = 0;
  for (const SpanSeconds& rank : ranks_) lead += own_work(*slowest) - own_work(rank);
  if (!matters(lead / static_cast<double>(ranks_.size() - 1))) return std::nullopt;
  return static_cast<int>(slowest - ranks_.begin());
}

std::optional<int> RankTimings::starved() const {
  const auto hungriest =
      std::ranges::max_element(ranks_, {}, [](const SpanSeconds& rank) { return rank[Span::kData]; });
  if (hungriest == ranks_.end() || !matters((*hungriest)[Span::kData])) return std::nullopt;
  return static_cast<int>(hungriest - ranks_.begin());
}

}  // namespace trainer
