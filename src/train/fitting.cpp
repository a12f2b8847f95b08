#include "train/fitting.h"

#include "base/error.h"
#include "base/text.h"
#include "kernels/devices.h"
#include "kernels/fp8.h"
#include "train/engine.h"

namespace trainer {
namespace {

// That of the first rank, which holds no memory.
Engine counting_engine(const Recipe& recipe, const Layout& layout, const Device& device) {
  static const std::unique_ptr<Backend> never_called = open_cpu(1);
  Layout first = layout;
  first.mesh = Mesh::of(0, layout.mesh.world.count, layout.mesh.tensor_parallel.count);
  return {recipe, first, *never_called, Memory::counting(device)};
}

// Heads need no check, since all the sizes that attention supports on a GPU are such multiples.
void require_fp8(const TransformerSpec& model, int tensor_ranks, const DeviceInfo& device) {
  if (model.experts) throw InputError(R"(precision: "fp8" does not work with experts; choose "bf16")");
  if (!device.multiplies_fp8) {
    throw InputError("precision: \"fp8\" needs a GPU of compute capability 8.9 (Ada) or newer, which {} is not",
                     device.kind == DeviceKind::kCpu ? "the CPU" : device.name);
  }
  const auto require_multiple = [](int64_t width, const std::string& fact) {
    if (width % kFp8Multiple == 0) return;
    throw InputError("precision: \"fp8\" needs widths that are multiples of {}, and {}", kFp8Multiple, fact);
  };
  require_multiple(model.width, fmt::format("model.width is {}", model.width));
  const int64_t part = FeedForward::width_on_rank(model, tensor_ranks);
  require_multiple(part, tensor_ranks == 1
                             ? fmt::format("model.ffn_width is {}", part)
                             : fmt::format("parallel.tensor leaves each rank {} of model.ffn_width", part));
}

}  // namespace

Layout choose_precision(const Recipe& recipe, const DeviceInfo& device) {
  Layout layout;
  if (!recipe.model.transformer) return layout;
  if (const auto unsupported = find_unsupported_shape(*recipe.model.transformer, device)) {
    throw InputError("{}: {}", recipe.config.model.from ? "model.from" : unsupported->key, unsupported->why);
  }
  if (const auto unsupported =
          recipe.teacher ? find_unsupported_shape(*recipe.teacher->model.transformer, device) : std::nullopt) {
    throw InputError("objective.teacher: {}", unsupported->why);
  }
  const std::string& precision = recipe.config.precision;
  if (device.kind == DeviceKind::kCpu) {
    if (precision == "bf16") layout.operands = DType::kBf16;
  } else if (precision != "fp32") {
    layout.dtype = DType::kBf16;
  }
  if (precision == "fp8") {
    require_fp8(*recipe.model.transformer, recipe.config.tensor_ranks, device);
    if (recipe.task == Task::kTrain) layout.operands = DType::kE4M3;
  }
  return layout;
}

Mesh choose_mesh(const Recipe& recipe, int rank, int ranks) {
  if (!recipe.model.transformer) return Mesh::of(rank, ranks, 1);
  const TransformerSpec& model = *recipe.model.transformer;
  const int asked = recipe.config.tensor_ranks;
  if (model.heads.key_value % asked != 0) {
    std::vector<std::string> sizes;
    for (int64_t parts = 1; parts <= model.heads.key_value; ++parts) {
      if (model.heads.key_value % parts == 0) sizes.push_back(std::to_string(parts));
    }
    throw InputError("parallel.tensor: {} ranks cannot evenly split {}; it can be {}", asked,
                     counted(model.heads.key_value, "key-value head"), joined(sizes));
  }
  if (const int64_t heads = recipe.teacher ? recipe.teacher->model.transformer->heads.key_value : 0;
      heads % asked != 0) {
    throw InputError("parallel.tensor: {} ranks cannot evenly split the teacher's {}", asked,
                     counted(heads, "key-value head"));
  }
  if (ranks % asked != 0) {
    throw InputError("parallel.tensor: {} does not divide the job's {}; start a multiple of it, as with --nproc {}",
                     asked, counted(ranks, "rank"), round_up(ranks, asked));
  }
  return Mesh::of(rank, ranks, asked);
}

MemoryPlan plan_memory(const Recipe& recipe, const Layout& layout, const Device& device) {
  return counting_engine(recipe, layout, device).memory.plan();
}

int64_t checkpoint_bytes(const Recipe& recipe, const Layout& layout, const Device& device) {
  return bytes_of(counting_engine(recipe, layout, device).state->plan_files());
}

std::optional<std::string> find_uneven_groups(const Recipe& recipe, const Layout& layout) {
  const BatchOptions& batch = recipe.config.batch;
  const int replicas = layout.mesh.data_parallel.count;
  const auto largest_share = [&](int64_t group) {
    return BatchSizes{batch.global, batch.mini, layout.micro, group}.share(batch.mini, 0, replicas);
  };
  if (recipe.task != Task::kTrain || largest_share(batch.group) == largest_share(1)) return std::nullopt;
  return fmt::format(
      "batch.group: an update has {} for {} replicas, so some wait while the first works on {}; with groups of 1 it "
      "would have {}",
      counted(ceil_div(batch.mini, layout.micro * batch.group), "group"), replicas,
      counted(largest_share(batch.group), "sample"), largest_share(1));
}

}  // namespace trainer
