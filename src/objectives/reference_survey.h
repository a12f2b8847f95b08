// Runs the reference over the pairs that a launch will meet and whose sums it lacks. For that time the model itself
// holds the reference's weights.
#pragma once

#include "objectives/objective.h"
#include "objectives/pair_feed.h"

namespace trainer {

class ReferenceSurvey {
 public:
  // Leaves the model's sums for the pairs that the feed has sent where the reference's belong.
  using Measure = std::function<void(PairFeed& feed, const LocalBatch& sent)>;

  // No feed takes more than `most_pairs` at a time.
  ReferenceSurvey(int64_t most_pairs, const ObjectiveParts& parts);

  // Either feed may be null. The model's weights are then undefined. Collective.
  void run(const StartContext& context, PairFeed* train, PairFeed* eval, const Measure& measure);
  const ReferenceSums& sums() const { return sums_; }

 private:
  // Some steps or chunks of a set.
  struct Walk {
    PairFeed& feed;
    const Mixture& samples;
    std::optional<Shuffle> shuffle;
    int64_t chunks = 0;
    std::function<SampleRange(int64_t chunk)> range_of;
  };

  static Walk walk_all_of(const Mixture& samples, PairFeed& feed);
  void cover(const Batch& chunk, PairFeed& feed, const StartContext& context, const Measure& measure);
  void add_over_replicas(std::vector<int64_t>& values);

  const Recipe& recipe_;
  const Layout& layout_;
  ModelInstance& model_;
  Backend& backend_;
  Tensor exchanged_;
  ReferenceSums sums_;
  bool holds_reference_ = false;
};

}  // namespace trainer
