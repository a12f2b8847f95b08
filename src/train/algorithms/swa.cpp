// Stochastic weight averaging: the plain mean of snapshots from late in the run replaces the weights.
#include "model/stores/state.h"
#include "train/algorithms/plug_in.h"

namespace trainer {

class Swa final : public Algorithm {
 public:
  explicit Swa(Section& options)
      : start_(options.get("start", Length{0.7, Length::Unit::kDuration}, "`swa`: the first snapshot is taken then.")),
        end_(options.get("end", Length{1, Length::Unit::kDuration}, "`swa`: the mean replaces the weights then.")),
        every_(options.get("every", Length{1}, "`swa`: the length between snapshots.", kPositive)) {}

  void set_up(const Recipe& recipe, const KeepState& keep) override {
    const Timeline& timeline = *recipe.timeline;
    require(first_step(timeline) <= timeline.steps_in(end_) && timeline.steps_in(end_) <= timeline.total_steps(), "swa",
            "an end that is neither before its start nor after the run's");
    mean_ = &keep("swa");
  }

  void after_step(const Moment& now, Weights& weights, Notebook& notebook) const override {
    const int64_t since_start = now.steps_done - first_step(now.timeline);
    const int64_t end = now.timeline.steps_in(end_);
    if (since_start < 0 || now.steps_done > end) return;
    // A run that is made longer may start its mean again later.
    const std::string snapshots = fmt::format("swa.snapshots_since_{}", first_step(now.timeline));
    if (since_start % std::max<int64_t>(1, now.timeline.steps_spanned(every_)) == 0) {
      mean_->move_towards(weights.master(), 1 / ++notebook[snapshots]);
    }
    if (now.steps_done == end && notebook.contains(snapshots)) weights.assign(*mean_);
  }

 private:
  int64_t first_step(const Timeline& timeline) const { return std::max<int64_t>(1, timeline.steps_in(start_)); }

  Length start_;
  Length end_;
  Length every_;
  State* mean_ = nullptr;
};

template AlgorithmMaker read_algorithm<Swa>(Section&);

}  // namespace trainer
