// Ends the run once a metric of the evaluation has not improved for a while.
#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "checkpoint/best_evaluation.h"
#include "metrics/log.h"
#include "train/algorithms/plug_in.h"

namespace trainer {

class EarlyStopping final : public Algorithm {
 public:
  explicit EarlyStopping(Section& options)
      : metric_(options.get<std::string>(
            "metric", "loss",
            "`early_stopping`: a field of the `eval` records. Accuracy and reward should rise, and the others fall.")),
        set_(options.nullable<std::string>("name", "`early_stopping`: the evaluation set, if it has a name.")
                 .value_or("")),
        patience_(options.get("patience", Length{1, Length::Unit::kEpochs},
                              "`early_stopping`: it stops at an evaluation more than this long after the best.")),
        min_delta_(options.get("min_delta", 0.0, "`early_stopping`: less than this is no improvement.", kNotNegative)),
        patience_lacks_unit_(options.lacks_unit("patience")) {}

  void set_up(const Recipe& recipe, const KeepState& /*keep*/) override {
    require(recipe.config.eval_every.has_value(), "early_stopping", "eval.every");
    const int64_t period = recipe.timeline->steps_spanned(*recipe.config.eval_every);
    if (const auto patience = static_cast<int64_t>(patience_.amount); patience_lacks_unit_ && patience < period) {
      // It stops at the first evaluation that comes more than its patience after the best.
      throw InputError(
          R"(algorithms: early_stopping's patience counts steps, and {} is less than the {} of eval.every. To stop after {} without a gain, as transformers would, write "{}step"; or write "{}step" if steps were meant)",
          patience, period, counted(patience, "evaluation"), std::max<int64_t>(0, patience - 1) * period, patience);
    }
    require(std::ranges::count(recipe.corpus.eval, set_, &EvalSet::name) > 0, "early_stopping",
            set_.empty() ? "a set in data.eval that has no name, or else the name of one"
                         : "a set in data.eval with that name");
    const EvalSet& set = *std::ranges::find(recipe.corpus.eval, set_, &EvalSet::name);
    const std::vector<std::string> known = recipe.evaluation_fields(set);
    require(std::ranges::count(known, metric_) > 0, "early_stopping", "a metric that this run has: " + joined(known));
    // After a change of metric or of samples, the old best means nothing.
    prefix_ = fmt::format("early_stopping.{}.{}.", metric_, set.samples.fingerprint());
  }

  void after_evaluation(const Moment& now, std::span<const Evaluation> sets, Notebook& notebook) const override {
    const Metrics& metrics = std::ranges::find(sets, set_, &Evaluation::name)->metrics;
    const double value = std::ranges::find(metrics, metric_, &Metric::name)->value.value_or(NAN);
    const double better = better_direction(metric_);
    const auto best = notebook.find(key("best"));
    notebook[key("last_step")] = static_cast<double>(now.steps_done);
    if (std::isfinite(value) && (best == notebook.end() || better * (value - best->second) > min_delta_)) {
      notebook[key("best")] = value;
      notebook[key("best_step")] = static_cast<double>(now.steps_done);
    }
  }

  bool ends_run(const Moment& now, const Notebook& notebook) const override {
    if (!notebook.contains(key("best"))) return false;
    const double waited = notebook.at(key("last_step")) - notebook.at(key("best_step"));
    return waited > static_cast<double>(now.timeline.steps_spanned(patience_));
  }

 private:
  std::string key(const char* what) const { return prefix_ + what; }

  std::string metric_;
  std::string set_;
  Length patience_;
  double min_delta_;
  bool patience_lacks_unit_;
  std::string prefix_;
};

template AlgorithmMaker read_algorithm<EarlyStopping>(Section&);

}  // namespace trainer
