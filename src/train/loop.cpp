#include "train/loop.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "train/evaluation.h"

namespace trainer {

Loop::Loop(Engine& engine, const Progress& progress, const StopConditions& stop, CheckpointWriter& checkpoints,
           Spans& spans, Log& log)
    : engine_(engine),
      config_(engine.recipe.config),
      timeline_(*engine.recipe.timeline),
      stop_(stop),
      checkpoints_(checkpoints),
      spans_(spans),
      log_(log),
      loader_(engine.recipe.corpus.train,
              config_.data.shuffle ? std::optional(Shuffle{config_.seed, config_.data.shuffle_shards}) : std::nullopt),
      clock_(progress.clock),
      evaluation_owed_(progress.evaluation_owed) {}

int Loop::run() {
  std::optional<Ending> ending = evaluate_if_owed();
  if (!ending) ending = decide_ending({});
  if (!ending) {
    fetch_step(clock_.step);
    if (unreadable_) std::rethrow_exception(unreadable_);
    engine_.backend.synchronize();
  }
  while (!ending) {
    const Totals totals = global_step();
    stop_if_not_finite(totals);
    clock_.advance(totals);
    ending = decide_ending(totals.votes());
    report(totals, ending.has_value());

    evaluation_owed_ = is_due(config_.eval_every) || clock_.step == timeline_.total_steps();
    const bool in_a_hurry = ending && (ending->signal != 0 || (ending->reason == "stopped" && totals.votes().stop > 0));
    if (const auto cut_short = in_a_hurry ? std::nullopt : evaluate_if_owed()) ending = cut_short;
    save(totals.votes(), ending.has_value());
  }
  if (ending->reason == "error") {
    // The ranks that could not read say why. All is saved, so the run goes on from here once the data is mended.
    if (unreadable_) std::rethrow_exception(unreadable_);
    return kExitBadInput;
  }
  log_.end(clock_.step, ending->reason);
  return ending->signal != 0 ? 128 + ending->signal : 0;
}

Totals Loop::global_step() {
  const auto span = spans_.open("global_step");
  const auto started = std::chrono::steady_clock::now();
  const int64_t updates = std::ssize(step_);
  const Pass pass{.weights = engine_.weights.flat(),
                  .loss = engine_.statistics.loss(),
                  .dropout = static_cast<float>(config_.model.dropout),
                  .dropout_key = random_bits(random_key(config_.seed, Purpose::kDropout), clock_.step)};
  engine_.statistics.clear();
  facts_.has_polyak_loss = config_.polyak && (clock_.step + 1) % config_.polyak->loss_every == 0;
  if (facts_.has_polyak_loss) measure_polyak_loss(pass);

  Counts counts;
  for (int64_t index = 0; index < updates; ++index) {
    mini_batch(step_[index], index, pass);
    counts += step_[index].my_counts;
  }
  if (config_.exact) engine_.weights.master().add_to_hash(engine_.statistics.weights_hash());
  if (clock_.step + 1 < timeline_.total_steps()) fetch_step(clock_.step + 1);

  Votes votes = stop_.vote();
  votes.unreadable = unreadable_ != nullptr;
  votes.writing = checkpoints_.writing();
  Totals totals = engine_.statistics.reduce(counts, votes, updates);
  facts_.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  return totals;
}

void Loop::mini_batch(const MiniBatch& mini, int64_t index, const Pass& pass) {
  const auto span = spans_.open("mini_batch");
  Optimizer& optimizer = *engine_.optimizer;
  facts_.lr = engine_.recipe.schedule(timeline_.updates_in(clock_.step) + index);
  facts_.has_gradient = mini.targets > 0;
  if (!facts_.has_gradient) return optimizer.pass();

  Gradients& gradients = *engine_.gradients;
  const Tensor squared_norm = engine_.statistics.squared_norm(index);
  gradients.begin(mini.targets, mini.micro_batches, std::ssize(mini.mine), squared_norm);
  for (const MicroBatch& micro : mini.mine) {
    const auto micro_span = spans_.open("micro_batch");
    spans_.time("forward", [&] { engine_.model.forward(pass, micro); });
    spans_.time("backward", [&] { engine_.model.backward(pass, micro, gradients.next_sink()); });
  }
  const Tensor gradient = spans_.time("reduction", [&] { return gradients.finish(); });
  // The device refuses such an update by itself. Going on afterwards needs the host to know, for Adam's count.
  if (config_.optimizer.skip_non_finite && !std::isfinite(engine_.statistics.wait_for_norm(index))) return;
  spans_.time("optimizer", [&] { optimizer.update(facts_.lr, gradient, squared_norm); });
}

void Loop::measure_polyak_loss(Pass pass) {
  const auto span = spans_.open("polyak");
  pass.weights = engine_.gathered(*engine_.optimizer->average(), engine_.layout.dtype);
  pass.loss = engine_.statistics.polyak_loss();
  for (const MiniBatch& mini : step_) {
    for (const MicroBatch& micro : mini.mine) engine_.model.evaluate(pass, micro);
  }
}

// Runs before the step before it is waited for, so that a device never waits for its input.
void Loop::fetch_step(int64_t steps_done) {
  const auto span = spans_.open("data");
  try {
    const bool is_last = steps_done + 1 == timeline_.total_steps();
    Batch& batch = loader_.load(timeline_.stretch(steps_done),
                                is_last ? std::nullopt : std::optional(timeline_.stretch(steps_done + 1)));
    for (const auto& algorithm : config_.algorithms) algorithm->after_dataloader(timeline_, steps_done, batch);
    step_ = engine_.train_feed->send(batch);
  } catch (const Error&) {
    unreadable_ = std::current_exception();
  }
}

void Loop::stop_if_not_finite(const Totals& totals) {
  const auto finite = [](double value) { return std::isfinite(value); };
  if (config_.optimizer.skip_non_finite || std::ranges::all_of(totals.gradient_norms(), finite)) return;
  checkpoints_.finish();
  throw Error(
      "the {} is not finite at step {}; nothing of that step is saved. A lower optimizer.lr may help, and "
      "optimizer.non_finite = \"skip\" passes over such updates",
      finite(totals.loss().value_or(0)) ? "gradient" : "loss", clock_.step + 1);
}

std::optional<Loop::Ending> Loop::decide_ending(const Votes& votes) const {
  const bool finished = clock_.step >= timeline_.total_steps();
  const int signal = agreed_signal(votes);
  if (signal != 0 && !(finished && !engine_.eval_feed)) return Ending{"signal", signal};
  if (finished) return Ending{"finished"};
  if (votes.unreadable > 0) return Ending{"error"};
  if (votes.stop > 0 || clock_.step >= stop_.after_step.value_or(INT64_MAX)) return Ending{"stopped"};
  return std::nullopt;
}

void Loop::report(const Totals& totals, bool is_last) {
  facts_.epoch = timeline_.epochs_in(clock_.step);
  if (is_last || is_due(config_.log_every)) log_.step(clock_, totals, facts_);
  log_.reach(clock_.step);
}

// Returns what cut it short, if anything did.
std::optional<Loop::Ending> Loop::evaluate_if_owed() {
  if (!evaluation_owed_ || !engine_.eval_feed) return std::nullopt;
  const auto votes =
      spans_.time("evaluation", [&] { return evaluate(engine_, clock_.step, stop_, log_, unreadable_); });
  evaluation_owed_ = votes.has_value();
  if (!votes) return std::nullopt;
  const int signal = agreed_signal(*votes);
  return Ending{signal != 0 ? "signal" : votes->unreadable > 0 ? "error" : "stopped", signal};
}

void Loop::save(const Votes& votes, bool is_last) {
  const bool can_publish = checkpoints_.pending() && votes.writing == 0;
  if (!is_last && !can_publish && !is_due(config_.checkpoint_every)) return;
  const auto span = spans_.open("checkpoint");
  const Progress progress{clock_, engine_.optimizer->counters(), evaluation_owed_ && engine_.eval_feed};
  if (is_last) {
    checkpoints_.save_and_wait(progress);
  } else if (is_due(config_.checkpoint_every)) {
    checkpoints_.start(progress);
  } else {
    checkpoints_.finish();
  }
}

bool Loop::is_due(const std::optional<Length>& every) const {
  return every && clock_.step % std::max<int64_t>(1, timeline_.steps_in(*every)) == 0;
}

}  // namespace trainer
