#include "train/checkpoint_writer.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/hash.h"

namespace trainer {
namespace {

// Of a checkpoint that is not yet whole, or no longer.
constexpr std::string_view kPartialPrefix = ".partial-";

fs::path partial_path(const fs::path& output, int64_t step) {
  return output / fmt::format("{}{}", kPartialPrefix, step);
}

// Counting, unlike leaving at the first, is vectorised.
bool are_finite(std::span<const float> values) {
  return std::ranges::count_if(values, [](float value) { return !std::isfinite(value); }) == 0;
}

// A full disk should at least get back the space of the save that filled it.
template <class Write>
void or_give_up(const fs::path& partial, const Write& write) {
  try {
    write();
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    throw Error("saving failed, and earlier checkpoints are untouched: {}", error.what());
  }
}

}  // namespace

CheckpointWriter::CheckpointWriter(Engine& engine, RunIdentity& identity, Job& job, Log& log)
    : engine_(engine), identity_(identity), job_(job), log_(log), output_(engine.recipe.config.output) {}

void CheckpointWriter::remove_leftovers(const fs::path& output) {
  for (const fs::directory_entry& entry : fs::directory_iterator(output)) {
    if (entry.path().filename().string().starts_with(kPartialPrefix)) fs::remove_all(entry.path());
  }
}

template <class Take>
void CheckpointWriter::for_my_files(const Take& take) {
  const Mesh& mesh = engine_.layout.mesh;
  for (const SavedState& saved : engine_.saved_states) {
    const Tensor flat = engine_.gathered(*saved.state, DType::kF32);
    for (size_t i = 0; i < saved.files.size(); ++i) {
      if (saved.writers[i] == job_.rank()) {
        take(saved, saved.files[i], flat);
      } else if (saved.writers[i] / mesh.replica.count == mesh.replicas.index) {
        for (const Piece* piece : saved.files[i].pieces) engine_.collector->collect(*piece, flat);
      }
    }
  }
  engine_.backend.synchronize();
}

void CheckpointWriter::start(const Progress& progress) {
  finish();
  std::vector<std::pair<const SavedState*, const WeightFile*>> files;
  int64_t copied = 0;
  for_my_files([&](const SavedState& saved, const WeightFile& file, const Tensor& flat) {
    files.emplace_back(&saved, &file);
    for (const Piece* piece : file.pieces) {
      engine_.collector->collect(*piece, flat, std::span(engine_.snapshot.data<float>() + copied, piece->size()));
      copied += piece->size();
    }
  });
  pending_ = progress;
  background_ = std::async(std::launch::async, [this, files, step = progress.clock.step] {
    const float* next = engine_.snapshot.data<float>();
    const ValuesOf from_snapshot = [&](const Piece& piece) {
      return std::span(std::exchange(next, next + piece.size()), piece.size());
    };
    for (const auto& [saved, file] : files) write(step, *saved, *file, from_snapshot);
    write_descriptions(step);
  });
}

bool CheckpointWriter::writing() const {
  return background_.valid() && background_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

void CheckpointWriter::finish() {
  if (!pending_) return;
  background_.get();
  publish(*pending_);
  pending_.reset();
}

void CheckpointWriter::save_and_wait(const Progress& progress) {
  finish();
  for_my_files([&](const SavedState& saved, const WeightFile& file, const Tensor& flat) {
    write(progress.clock.step, saved, file, [&](const Piece& piece) { return engine_.collector->view(piece, flat); });
  });
  write_descriptions(progress.clock.step);
  publish(progress);
  if (removal_.valid()) removal_.get();
}

void CheckpointWriter::write(int64_t step, const SavedState& saved, const WeightFile& file, const ValuesOf& values_of) {
  const fs::path partial = partial_path(output_, step);
  or_give_up(partial, [&] {
    fs::create_directories(partial / saved.folder);
    checksums_[saved.folder / file.name] = write_weight_file(partial / saved.folder, file, [&](const Piece& piece) {
      const std::span<const float> values = values_of(piece);
      // An update may overflow although its gradient was finite, and after the last no loss would show that.
      if (saved.stem == kModelStem && !are_finite(values)) {
        throw Error("{} is not finite after step {}; a lower optimizer.lr may help", piece.name, step);
      }
      return values;
    });
  });
}

// The small files: indexes, and what makes a folder of weights a Hugging Face model.
void CheckpointWriter::write_descriptions(int64_t step) {
  if (job_.rank() != 0) return;
  const fs::path partial = partial_path(output_, step);
  for (const SavedState& saved : engine_.saved_states) {
    std::map<std::string, std::string> texts;
    if (saved.stem == kModelStem) {
      texts = engine_.recipe.tokenizer.files();
      texts["config.json"] = engine_.recipe.config_json();
    }
    if (saved.files.size() > 1) texts.insert(weight_index(saved.stem, saved.files));
    or_give_up(partial, [&] {
      fs::create_directories(partial / saved.folder);
      for (const auto& [name, text] : texts) {
        write_file(partial / saved.folder / name, text);
        checksums_[saved.folder / name] = Hasher().add(text).digest();
      }
    });
  }
}

void CheckpointWriter::publish(const Progress& progress) {
  const std::vector<std::string> reports = job_.all_gather(to_text(std::exchange(checksums_, {})));
  const int64_t step = progress.clock.step;
  Manifest manifest = identity_.manifest(progress);
  if (job_.rank() == 0) {
    const fs::path partial = partial_path(output_, step);
    for (const std::string& report : reports) manifest.checksums.merge(Json::parse(report).get<Checksums>());
    or_give_up(partial, [&] {
      for (const auto& [name, checksum] : manifest.checksums) {
        if (!fs::exists(partial / name))
          throw Error("rank 0 cannot see {}; all ranks must share the output folder", name);
      }
      write_file(partial / Manifest::kFileName, manifest.to_text());
      for (const SavedState& saved : engine_.saved_states) File::open(partial / saved.folder).sync();
      log_.sync();  // the history must reach as far as the checkpoint
      fs::rename(partial, checkpoint_path(output_, step));
    });
    link_latest(output_, step);
    retire_old_checkpoints();
  }
  log_.checkpoint(step, checkpoint_path(output_, step));
}

// Renaming is instant and atomic; the slow removal that follows holds nobody up.
void CheckpointWriter::retire_old_checkpoints() {
  if (removal_.valid()) removal_.get();
  const std::vector<int64_t> steps = list_checkpoints(output_);
  std::vector<fs::path> retired;
  for (auto i = static_cast<size_t>(engine_.recipe.config.checkpoints_kept); i < steps.size(); ++i) {
    fs::rename(checkpoint_path(output_, steps[i]), retired.emplace_back(partial_path(output_, steps[i])));
  }
  removal_ = std::async(std::launch::async, [retired] {
    std::error_code left_for_the_next_launch;
    for (const fs::path& path : retired) fs::remove_all(path, left_for_the_next_launch);
  });
}

}  // namespace trainer
