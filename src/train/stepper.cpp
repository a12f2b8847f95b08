#include "train/stepper.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace trainer {

Stepper::Stepper(const Recipe& recipe, TrainingState& state, Objective& objective, Statistics& statistics,
                 const Events& events, Spans& spans, Job& job)
    : recipe_(recipe),
      config_(recipe.config),
      timeline_(*recipe.timeline),
      state_(state),
      objective_(objective),
      statistics_(statistics),
      events_(events),
      spans_(spans),
      job_(job),
      reads_whole_step_(events.need_whole_step()),
      loader_(recipe.corpus.train, recipe.shuffle(),
              [this](int64_t sample) { return reads_whole_step_ || objective_.trains_on(sample); }) {}

std::exception_ptr Stepper::fetch(int64_t steps_done) {
  const auto span = spans_.open(Span::kData);
  fetched_.clear();
  try {
    const bool is_last = steps_done + 1 == timeline_.total_steps();
    events_.fire(steps_done, &Algorithm::before_dataloader);
    Batch& batch = loader_.load(timeline_.stretch(steps_done),
                                is_last ? std::nullopt : std::optional(timeline_.stretch(steps_done + 1)));
    const int64_t samples = batch.size();
    events_.fire(steps_done, &Algorithm::after_dataloader, batch);
    if (!reads_whole_step_ && batch.size() != samples)
      throw Error("an algorithm changed the number of a step's samples, for which it needs the whole step");
    fetched_ = objective_.receive(batch);
  } catch (const Error&) {
    return std::current_exception();
  }
  return nullptr;
}

Stepper::Queued Stepper::queue(int64_t steps_done) {
  steps_done_ = steps_done;
  statistics_.clear();
  state_.model.trained().store().start_gather();  // the objective may run passes as it begins the step
  StepSettings settings;
  events_.fire(steps_done, &Algorithm::before_step, settings, state_.notebook);
  Pass pass{
      .weights = state_.model.weights(),
      .loss = {.smoothing = static_cast<float>(settings.smoothing), .z_loss = static_cast<float>(settings.z_loss)},
      .dropout = static_cast<float>(config_.model.dropout),
      .adapter_dropout = recipe_.model.adapter ? static_cast<float>(recipe_.model.adapter->options.dropout) : 0,
      .dropout_key = random_bits(random_key(config_.seed, Purpose::kDropout), steps_done)};
  const LocalBatch local = objective_.begin_step({steps_done, state_.average(), spans_, job_, fetched_by_all_}, pass);

  if (state_.balance) {
    state_.balance->begin_step(state_.notebook);
    pass.balance = &*state_.balance;
  }

  const int64_t updates = std::ssize(local.minis) * config_.objective.iterations;
  for (int64_t index = 0; index < updates; ++index) {
    events_.fire(steps_done, &Algorithm::before_mini_batch);
    mini_batch({.mini = local.minis[index % local.minis.size()],
                .pass = pass,
                .frozen_layers = std::clamp<int64_t>(settings.frozen_layers, 0, recipe_.layers() - 1),
                .draw_key = random_bits(random_key(config_.seed, Purpose::kFisher), steps_done),
                .squared_norm = statistics_.squared_norm(index)},
               index);
    events_.fire(steps_done, &Algorithm::after_mini_batch);
  }
  events_.fire(steps_done + 1, &Algorithm::after_step, state_.model.trained(), state_.notebook);
  if (config_.exact) state_.model.trained().master().add_to_hash(statistics_.weights_hash());
  return {local.counts, updates, std::exchange(facts_, {})};
}

Metrics Stepper::conclude() { return state_.balance ? state_.balance->end_step(state_.notebook) : Metrics{}; }

void Stepper::mini_batch(UpdateContext context, int64_t index) {
  const auto span = spans_.open(Span::kMiniBatch);
  state_.model.trained().store().start_gather();
  facts_.lr = recipe_.schedule(timeline_.updates_in(steps_done_) + index);
  facts_.has_gradient = context.mini.divisor > 0;
  if (!facts_.has_gradient) return state_.optimizer.pass();

  if (MatrixMethod* method = state_.optimizer.matrix_method(); method != nullptr && method->observes())
    spans_.time(Span::kCurvature, [&] { method->observe(context); });
  if (state_.balance) state_.balance->begin_update(context.mini.tokens);
  GradientSum& gradients = state_.model.gradients();
  for (const MicroBatch* dealt : gradients.begin(context.mini, context.frozen_layers, context.squared_norm)) {
    objective_.begin_micro_batch(dealt, spans_);
    if (dealt == nullptr) {
      const Backward backward = gradients.next_pass();
      spans_.time(Span::kReduction, [&] { state_.model.passes().sit_out(context.pass.weights, &backward); });
      continue;
    }
    const MicroBatch& micro = *dealt;
    const auto micro_span = spans_.open(Span::kMicroBatch);
    events_.fire(steps_done_, &Algorithm::before_micro_batch);
    spans_.time(Span::kForward, [&] { state_.model.passes().forward(context.pass, micro); });
    spans_.time(Span::kBackward, [&] { state_.model.passes().backward(context.pass, micro, gradients.next_pass()); });
    events_.fire(steps_done_, &Algorithm::after_micro_batch);
  }
  context.gradient = spans_.time(Span::kReduction, [&] { return gradients.finish(); });
  update(context, index);
}

void Stepper::update(UpdateContext& context, int64_t index) {
  // The device refuses such an update by itself. Going on afterwards needs the host to know, for Adam's count.
  if (config_.optimizer.skip_non_finite && !std::isfinite(statistics_.wait_for_norm(index))) return;
  const auto span = spans_.open(Span::kOptimizer);
  events_.fire(steps_done_, &Algorithm::before_update, facts_.lr);
  context.lr = facts_.lr;
  state_.optimizer.update(context);
  if (state_.balance) state_.balance->end_update();
  if (const MatrixMethod* method = state_.optimizer.matrix_method()) {
    std::ranges::move(method->metrics(), std::back_inserter(facts_.metrics));  // of each name, the last counts
  }
  events_.fire(steps_done_, &Algorithm::after_update, state_.model.trained());
}

}  // namespace trainer
