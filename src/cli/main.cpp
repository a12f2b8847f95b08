#include <cstdio>

#include "base/signals.h"
#include "cli/arguments.h"
#include "comm/spawn.h"
#include "kernels/devices.h"
#include "train/config.h"
#include "train/fitting.h"

namespace trainer {
namespace {

int run_command(const Invocation& invocation, Config config, Job& job) {
  constexpr std::array kCommands = {train_command, plan_command, eval_command};
  return kCommands.at(static_cast<size_t>(invocation.command))(std::move(config), invocation.arguments, job);
}

void run_alone(const CommandLine& parsed) {
  if (const auto* text = std::get_if<std::string>(&parsed)) fmt::print("{}", *text);
  if (const auto* arguments = std::get_if<PrepareArguments>(&parsed)) prepare_command(*arguments);
  if (const auto* arguments = std::get_if<SampleArguments>(&parsed)) sample_command(*arguments);
  if (const auto* arguments = std::get_if<ReportArguments>(&parsed)) report_command(*arguments);
}

// The ranks meet before they read anything, so that even a typing error is reported once.
int run_as_rank(const Placement& placement, int argc, char** argv) {
  catch_stop_signals();
  Job job(placement);
  return or_fail(job, [&] {
    const auto parsed = parse_command_line(argc, argv);
    if (!std::holds_alternative<Invocation>(parsed)) {
      if (job.rank() == 0) run_alone(parsed);
      job.finish();
      return 0;
    }
    const auto& invocation = std::get<Invocation>(parsed);
    return run_command(invocation, load_config(invocation.arguments.config, invocation.arguments.overrides), job);
  });
}

int run_without_launcher(int argc, char** argv) {
  const auto parsed = parse_command_line(argc, argv);
  if (!std::holds_alternative<Invocation>(parsed)) {
    run_alone(parsed);
    return 0;
  }
  const auto& invocation = std::get<Invocation>(parsed);
  if (invocation.command != Invocation::Command::kPlan) hold_stop_signals();
  Config config = load_config(invocation.arguments.config, invocation.arguments.overrides);
  if (invocation.command != Invocation::Command::kPlan) {
    const int gpus = runs_on_gpu(config) ? find_gpus().count : 0;
    const int ranks = invocation.arguments.nproc.value_or(std::max(1, gpus));
    if (gpus > 0 && ranks > gpus)
      throw InputError("--nproc {}: each rank needs a GPU of its own, and there are {}", ranks, gpus);
    if (ranks > 1) return spawn_ranks(ranks, argv);
    catch_stop_signals();
  }
  Job job(Placement{});
  return or_fail(job, [&] { return run_command(invocation, std::move(config), job); });
}

}  // namespace
}  // namespace trainer

int main(int argc, char** argv) {
  try {
    const std::optional<trainer::Placement> placement = trainer::find_placement();
    return placement ? trainer::run_as_rank(*placement, argc, argv) : trainer::run_without_launcher(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return trainer::exit_status(error);
  }
}
