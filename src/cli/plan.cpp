#include <nlohmann/json.hpp>

#include "base/text.h"
#include "cli/commands.h"
#include "kernels/devices.h"
#include "storage/remote.h"
#include "train/description.h"
#include "train/fitting.h"
#include "train/rank.h"

namespace trainer {
namespace {

struct Plan {
  const Recipe& recipe;
  Layout layout;
  MemoryPlan memory;
  int64_t free_bytes = 0;

  // The samples of a full mini-batch that each rank gets.
  std::vector<int64_t> shares() const {
    const Cut cut{recipe.config.batch.global, recipe.config.batch.mini, layout.micro};
    std::vector<int64_t> samples(layout.replicas.count);
    for (int rank = 0; rank < layout.replicas.count; ++rank)
      samples[rank] = cut.share(cut.mini, rank, layout.replicas.count);
    return samples;
  }
};

// A URL may hold a password, and a plan is what people paste into reports.
Json fit_to_show(Json value) {
  if (value.is_string()) return without_secrets(value.get<std::string>());
  if (value.is_structured()) {
    for (Json& part : value) part = fit_to_show(part);
  }
  return value;
}

Json as_record(const Plan& plan, const DeviceInfo& device) {
  const Timeline& timeline = *plan.recipe.timeline;
  Json memory = Json::object();
  for (size_t use = 0; use < kUseNames.size(); ++use) memory[std::string(kUseNames[use])] = plan.memory.bytes[use];
  memory["total"] = plan.memory.total();
  return {{"event", "plan"},
          {"config", fit_to_show(*plan.recipe.config.resolved)},
          {"world_size", plan.layout.replicas.count},
          {"replicas", plan.layout.replicas.count},
          {"device", device_name(device)},
          {"precision", plan.layout.precision()},
          {"parameters", count_parameters(plan.recipe.model)},
          {"samples", plan.recipe.corpus.train.size()},
          {"steps_per_epoch", timeline.steps_per_epoch()},
          {"total_steps", timeline.total_steps()},
          {"total_updates", timeline.updates_in(timeline.total_steps())},
          {"micro", plan.layout.micro},
          {"shares", plan.shares()},
          {"memory", memory}};
}

// A section to a line.
std::string describe_config(const Json& config) {
  std::vector<std::string> lines;
  for (const auto& [key, value] : config.items()) lines.push_back(fmt::format("  \"{}\": {}", key, to_text(value)));
  return "{\n" + joined(lines, ",\n") + "\n}\n";
}

std::string describe_split(const Plan& plan) {
  std::string text = "each update\n";
  const std::vector<int64_t> shares = plan.shares();
  for (auto first = shares.begin(); first != shares.end();) {
    const auto end = std::find_if(first, shares.end(), [&](int64_t share) { return share != *first; });
    const std::string ranks = end - first == 1
                                  ? fmt::format("rank {}", first - shares.begin())
                                  : fmt::format("ranks {}-{}", first - shares.begin(), end - shares.begin() - 1);
    text += fmt::format("  {:<14}{}\n", ranks,
                        *first == 0 ? "idle"
                                    : fmt::format("{} in {}", counted(*first, "sample"),
                                                  counted(ceil_div(*first, plan.layout.micro), "micro-batch")));
    first = end;
  }
  return text;
}

std::string describe_memory(const Plan& plan) {
  std::string text = "memory of a rank\n";
  for (size_t use = 0; use < kUseNames.size(); ++use) {
    if (plan.memory.bytes[use] > 0)
      text += fmt::format("  {:<14}{:>10}\n", kUseNames[use], format_bytes(plan.memory.bytes[use]));
  }
  return text + fmt::format("  {:<14}{:>10} of {} free\n", "total", format_bytes(plan.memory.total()),
                            format_bytes(plan.free_bytes));
}

void print_plan(Config config, const Arguments& arguments, const Job& job) {
  const Recipe recipe(std::move(config), Task::kTrain);
  // Without a launcher the ranks are only imagined, so there may be more of them than this machine could run.
  const bool launched = job.launcher() != "none";
  const int ranks =
      launched ? job.size() : arguments.nproc.value_or(runs_on_gpu(recipe.config) ? find_gpus().count : 1);
  const int threads = launched ? job.threads() : std::max(1, job.threads() / ranks);
  const auto backend = open_backend(recipe.config, job.local_rank(), threads);
  const DeviceInfo& device = backend->info();

  Plan plan{recipe, {{.count = ranks}, choose_precision(recipe, device)}};
  plan.free_bytes = free_bytes_per_rank(device, launched ? job.local_size() : ranks);
  plan.layout.micro = choose_micro_batch(recipe, plan.layout, *backend, plan.free_bytes);
  plan.memory = plan_memory(recipe, plan.layout, *backend);
  if (recipe.config.model.from) {
    const WeightReader checked(*recipe.config.model.from, kModelStem,
                               TransformerLayout(recipe.model, /*granule=*/1).table);
  }

  std::ranges::for_each(recipe.notes, note);
  if (arguments.json) {
    fmt::print("{}\n", to_text(as_record(plan, device)));
  } else {
    fmt::print("{}\n{}\n{}\n{}", describe_config(fit_to_show(*recipe.config.resolved)),
               describe_run(recipe, plan.layout, device, job.launcher(), threads), describe_split(plan),
               describe_memory(plan));
  }
  require_fit(recipe, plan.layout, *backend, plan.free_bytes);
}

}  // namespace

int plan_command(Config config, const Arguments& arguments, Job& job) {
  if (job.rank() == 0) print_plan(std::move(config), arguments, job);
  job.finish();
  return 0;
}

}  // namespace trainer
