// Blends each example, and its answers, with another of the same step.
#include <cmath>

#include "train/algorithms/plug_in.h"

namespace trainer {

class Mixup final : public Algorithm {
 public:
  explicit Mixup(Section& options)
      : alpha_(options.get(
            "alpha", 0.2,
            "`mixup`: a step's share of the other example is drawn from Beta(alpha, alpha), and is at most a half.",
            {.low = 0, .high = 8, .includes_low = false})) {}

  void set_up(const Recipe& recipe, const KeepState& /*keep*/) override {
    require(recipe.config.sample_kind() == SampleKind::kExamples, "mixup", "an MLP, whose inputs can be blended");
  }

  void after_dataloader(const Moment& now, Batch& batch) const override {
    const uint64_t key = random_bits(random_key(now.seed, Purpose::kMixup), now.steps_done);
    const auto share = static_cast<float>(draw_share(random_bits(key, 0)));
    std::vector<int64_t> partners(batch.size());
    std::iota(partners.begin(), partners.end(), 0);
    for (int64_t i = batch.size() - 1; i > 0; --i) std::swap(partners[i], partners[random_bits(key, i) % (i + 1)]);

    const auto blend = [&](std::span<const float> own, std::span<const float> other) {
      std::vector<float> blended(own.size());
      for (size_t i = 0; i < own.size(); ++i) blended[i] = own[i] + share * (other[i] - own[i]);
      return blended;
    };
    Batch mixed;
    for (int64_t i = 0; i < batch.size(); ++i) {
      mixed.add_example(blend(batch.features(i), batch.features(partners[i])),
                        blend(batch.answers(i), batch.answers(partners[i])));
    }
    batch = std::move(mixed);
  }

 private:
  // By Johnk's method, in logarithms because a small alpha makes tiny powers.
  double draw_share(uint64_t key) const {
    for (uint64_t attempt = 0;; ++attempt) {
      const uint64_t bits = random_bits(key, attempt);
      const double x = std::log(static_cast<double>((bits >> 32) + 1) * 0x1p-32) / alpha_;
      const double y = std::log(static_cast<double>((bits & 0xffffffff) + 1) * 0x1p-32) / alpha_;
      if (std::exp(x) + std::exp(y) <= 1) return 1 / (1 + std::exp(std::abs(x - y)));
    }
  }

  double alpha_;
};

template AlgorithmMaker read_algorithm<Mixup>(Section&);

}  // namespace trainer
