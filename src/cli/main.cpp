#include <array>
#include <cstdio>

#include "base/printable.h"
#include "base/signals.h"
#include "base/url.h"
#include "cli/arguments.h"
#include "comm/spawn.h"
#include "kernels/devices.h"
#include "train/config.h"

namespace trainer {
namespace {

int run_command(const Invocation& invocation, Config config, Job& job) {
  constexpr std::array kCommands = {train_command, plan_command, eval_command};
  return kCommands.at(static_cast<size_t>(invocation.command))(std::move(config), invocation.arguments, job);
}

// How many ranks to start where no launcher has.
int ranks_to_start(std::optional<int> nproc, int gpus) {
  const int ranks = nproc.value_or(std::max(1, gpus));
  if (gpus > 0 && ranks > gpus)
    throw InputError("--nproc {}: each rank needs a GPU of its own, and there are {}", ranks, gpus);
  return ranks;
}

// The ranks meet before they read anything, so that even a typing error is reported once.
int run_as_rank(const Placement& placement, int argc, char** argv) {
  catch_stop_signals();
  Job job(placement);
  return or_fail(job, [&] {
    const CommandLine parsed = parse_command_line(argc, argv);
    if (const auto* doctor = std::get_if<DoctorArguments>(&parsed)) return doctor_command(*doctor, job);
    if (const auto* invocation = std::get_if<Invocation>(&parsed)) {
      return run_command(*invocation, load_config(invocation->arguments.config, invocation->arguments.overrides), job);
    }
    if (job.rank() == 0) std::get<LoneCommand>(parsed)();
    job.finish();
    return 0;
  });
}

int start(const Invocation& invocation, char** argv) {
  const bool only_plans = invocation.command == Invocation::Command::kPlan;
  if (!only_plans) hold_stop_signals();
  Config config = load_config(invocation.arguments.config, invocation.arguments.overrides);
  if (!only_plans) {
    const int ranks = ranks_to_start(invocation.arguments.nproc, gpus_to_use(config.device));
    if (ranks > 1) return spawn_ranks(ranks, argv);
    catch_stop_signals();
  }
  Job job(Placement{});
  return or_fail(job, [&] { return run_command(invocation, std::move(config), job); });
}

int start(const DoctorArguments& arguments, char** argv) {
  // A missing GPU is for the doctor to report.
  const int ranks = ranks_to_start(arguments.nproc, arguments.device == "cpu" ? 0 : find_gpus().count);
  if (ranks > 1) return spawn_ranks(ranks, argv);
  Job job(Placement{});
  return or_fail(job, [&] { return doctor_command(arguments, job); });
}

int start(const LoneCommand& command, char** /*argv*/) {
  command();
  return 0;
}

int run_without_launcher(int argc, char** argv) {
  return std::visit([&](const auto& command) { return start(command, argv); }, parse_command_line(argc, argv));
}

}  // namespace
}  // namespace trainer

int main(int argc, char** argv) {
  try {
    const std::optional<trainer::Placement> placement = trainer::find_placement();
    return placement ? trainer::run_as_rank(*placement, argc, argv) : trainer::run_without_launcher(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", trainer::printable(trainer::with_clean_urls(error.what())).c_str());
    return trainer::exit_status(error);
  }
}
