// A run: what it computes, and how that is laid out on the ranks.
#pragma once

#include "comm/mesh.h"
#include "config/config.h"
#include "config/teacher.h"
#include "config/timeline.h"
#include "data/corpus.h"
#include "data/tabular/example_schema.h"
#include "model/model_spec.h"

namespace trainer {

enum class Task : uint8_t { kTrain, kEvaluate };

// It follows from the config and the files that the config names, and from nothing else.
struct Recipe {
  Recipe(Config given, Task task);
  // For planning a changed run. Its timeline refers to the corpus of the original, which must outlive it.
  explicit Recipe(const Recipe&) = default;
  Recipe& operator=(const Recipe&) = delete;

  // For a resumed run, whose batches may have had other sizes until `steps_done`.
  void follow(std::vector<Batching> history, int64_t steps_done);

  // The settings that make this run the one it is, as a config whose data is fingerprints instead of paths.
  // Those are quick to make; see InputDigests for what they leave out.
  Json identity() const;

  int64_t layers() const { return model.layers(); }
  // What a checkpoint's config.json holds.
  std::string config_json() const;

  // The figures in a set's `eval` records. The first says which evaluation is the best.
  std::vector<std::string> evaluation_fields(const EvalSet& set) const;

  std::optional<Shuffle> shuffle() const;
  // The schedule's rate at the last update of so many steps.
  double last_lr(int64_t steps) const { return schedule(timeline->updates_in(steps) - 1); }

  // The ids that come before a completion of this record, as in fine-tuning. Throws InputError unless the model can
  // read them.
  std::vector<int32_t> encode_prompt(const Json& record) const;

  // Those of `eval.prompt`, and whether the chat template has written them.
  std::vector<int32_t> encode_preview() const;
  bool preview_is_reply() const;

  Config config;
  Task task;
  std::vector<std::string> notes;  // for the user, about the data
  Tokenizer tokenizer;
  ModelSpec model;
  std::optional<TeacherSpec> teacher;           // for training only
  std::optional<ExampleSchema> example_schema;  // of an MLP
  Corpus corpus;
  std::optional<Timeline> timeline;  // this and the schedule are for training only
  Schedule schedule;
};

// How a recipe is run here. None of it changes what is computed, beyond rounding.
struct Layout {
  Mesh mesh;
  DType dtype = DType::kF32;
  int64_t micro = 0;
  std::optional<DType> operands = {};  // see Workload
  Recompute recompute = Recompute::kNone;
  Sharding shard = Sharding::kOptimizer;
  Offload offload = Offload::kNone;

  std::string precision() const {
    const DType narrowest = operands.value_or(dtype);
    return is_fp8(narrowest) ? "fp8" : narrowest == DType::kBf16 ? "bf16" : "fp32";
  }
};

}  // namespace trainer
