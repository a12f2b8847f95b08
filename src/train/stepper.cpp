#include "train/stepper.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace trainer {

Stepper::Stepper(Engine& engine, Spans& spans, Job& job)
    : engine_(engine),
      config_(engine.recipe.config),
      timeline_(*engine.recipe.timeline),
      spans_(spans),
      job_(job),
      events_(engine),
      loader_(engine.recipe.corpus.train, engine.recipe.shuffle()) {}

std::exception_ptr Stepper::fetch(int64_t steps_done) {
  const auto span = spans_.open(Span::kData);
  try {
    const bool is_last = steps_done + 1 == timeline_.total_steps();
    events_.fire(steps_done, &Algorithm::before_dataloader);
    Batch& batch = loader_.load(timeline_.stretch(steps_done),
                                is_last ? std::nullopt : std::optional(timeline_.stretch(steps_done + 1)));
    events_.fire(steps_done, &Algorithm::after_dataloader, batch);
    engine_.objective->receive(batch);
  } catch (const Error&) {
    return std::current_exception();
  }
  return nullptr;
}

Stepper::Queued Stepper::queue(int64_t steps_done) {
  steps_done_ = steps_done;
  Statistics& statistics = engine_.statistics;
  statistics.clear();
  StepSettings settings;
  events_.fire(steps_done, &Algorithm::before_step, settings, engine_.notebook);
  Pass pass{.weights = engine_.weights.flat(),
            .loss = statistics[Statistic::kLoss],
            .smoothing = static_cast<float>(settings.smoothing),
            .z_loss = static_cast<float>(settings.z_loss),
            .dropout = static_cast<float>(config_.model.dropout),
            .dropout_key = random_bits(random_key(config_.seed, Purpose::kDropout), steps_done)};
  const Share share = engine_.objective->begin_step({steps_done, spans_, job_}, pass);

  const int64_t updates = std::ssize(share.minis) * config_.objective.iterations();
  for (int64_t index = 0; index < updates; ++index) {
    events_.fire(steps_done, &Algorithm::before_mini_batch);
    mini_batch({.mini = share.minis[index % share.minis.size()],
                .pass = pass,
                .frozen_layers = std::clamp<int64_t>(settings.frozen_layers, 0, engine_.recipe.layers() - 1),
                .draw_key = random_bits(random_key(config_.seed, Purpose::kFisher), steps_done),
                .squared_norm = statistics.squared_norm(index)},
               index);
    events_.fire(steps_done, &Algorithm::after_mini_batch);
  }
  events_.fire(steps_done + 1, &Algorithm::after_step, engine_.weights, engine_.notebook);
  if (config_.exact) engine_.weights.master().add_to_hash(statistics.weights_hash());
  return {share.counts, updates, std::exchange(facts_, {})};
}

void Stepper::mini_batch(Lesson lesson, int64_t index) {
  const auto span = spans_.open(Span::kMiniBatch);
  facts_.lr = engine_.recipe.schedule(timeline_.updates_in(steps_done_) + index);
  facts_.has_gradient = lesson.mini.targets > 0;
  if (!facts_.has_gradient) return engine_.optimizer->pass();

  Gradients& gradients = *engine_.gradients;
  if (MatrixMethod* method = engine_.optimizer->matrix_method(); method != nullptr && method->observes()) {
    lesson.gradient = gradients.lend();
    spans_.time(Span::kCurvature, [&] { method->observe(lesson); });
  }
  gradients.begin(lesson.mini, lesson.frozen_layers, lesson.squared_norm);
  for (const MicroBatch& micro : lesson.mini.mine) {
    const auto micro_span = spans_.open(Span::kMicroBatch);
    events_.fire(steps_done_, &Algorithm::before_micro_batch);
    spans_.time(Span::kForward, [&] { engine_.model->forward(lesson.pass, micro); });
    spans_.time(Span::kBackward, [&] { engine_.model->backward(lesson.pass, micro, gradients.next_sink()); });
    events_.fire(steps_done_, &Algorithm::after_micro_batch);
  }
  lesson.gradient = spans_.time(Span::kReduction, [&] { return gradients.finish(); });
  update(lesson, index);
}

void Stepper::update(Lesson& lesson, int64_t index) {
  // The device refuses such an update by itself. Going on afterwards needs the host to know, for Adam's count.
  if (config_.optimizer.skip_non_finite && !std::isfinite(engine_.statistics.wait_for_norm(index))) return;
  const auto span = spans_.open(Span::kOptimizer);
  events_.fire(steps_done_, &Algorithm::before_update, facts_.lr);
  lesson.lr = facts_.lr;
  engine_.optimizer->update(lesson);
  if (const MatrixMethod* method = engine_.optimizer->matrix_method()) {
    std::ranges::move(method->figures(), std::back_inserter(facts_.figures));  // of each name, the last counts
  }
  events_.fire(steps_done_, &Algorithm::after_update, engine_.weights);
}

}  // namespace trainer
