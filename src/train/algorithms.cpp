#include "train/algorithms.h"

namespace trainer {
namespace {

// Cuts the rows of the first steps short, and lets them grow evenly to their full length.
class SeqLengthWarmup : public Algorithm {
 public:
  explicit SeqLengthWarmup(Section& options)
      : duration_(
            options.get("duration", Length{0.3, Length::Unit::kDuration}, "`seq_length_warmup`: how long rows grow.")),
        shortest_(options.get<int64_t>("min", 8, "`seq_length_warmup`: tokens in a row of the first step.", kSize)),
        increment_(options.get<int64_t>("step", 8, "`seq_length_warmup`: rows grow by this many at a time.", kSize)) {}

  void after_dataloader(const Timeline& timeline, int64_t steps_done, Batch& batch) const override {
    const int64_t steps = timeline.steps_in(duration_);
    if (steps_done >= steps || shortest_ >= timeline.seq_len()) return;
    const size_t length =
        shortest_ + increment_ * ((timeline.seq_len() - shortest_) * steps_done / (steps * increment_));
    Batch shortened;
    for (int64_t i = 0; i < batch.size(); ++i) shortened.add(batch[i].part(0, std::min(length, batch[i].ids.size())));
    batch = std::move(shortened);
  }

 private:
  Length duration_;
  int64_t shortest_;
  int64_t increment_;
};

struct AlgorithmType {
  std::string_view name;
  std::shared_ptr<const Algorithm> (*read)(Section&);
};

template <class T>
std::shared_ptr<const Algorithm> read(Section& options) {
  return std::make_shared<T>(options);
}

constexpr AlgorithmType kAlgorithms[] = {{"seq_length_warmup", read<SeqLengthWarmup>}};

}  // namespace

Algorithms read_algorithms(std::vector<Section> entries) {
  Algorithms algorithms;
  for (Section& entry : entries) algorithms.push_back(entry.type(kAlgorithms, "", "Which algorithm.").read(entry));
  return algorithms;
}

}  // namespace trainer
