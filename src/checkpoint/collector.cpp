#include "checkpoint/collector.h"

#include <algorithm>

namespace trainer {
namespace {

bool is_split(const Parameter& parameter, const Mesh& mesh) {
  return mesh.tensor_parallel.count > 1 && parameter.split != Split::kNone;
}

}  // namespace

Collector::Collector(std::vector<SavedState> states, const Mesh& mesh, Backend& backend, Memory& memory)
    : states_(std::move(states)), mesh_(mesh), backend_(backend), chunks_(mesh.world.count) {
  // On a CPU a chunk should stay in the cache. On a GPU it must be long enough to hide a collective's latency.
  const int64_t usual = memory.is_host() ? 1 << 18 : (1 << 22) / mesh.tensor_parallel.count;
  int64_t largest = 0;
  int64_t at_a_time = 0;
  for (const SavedState& saved : states_) {
    for (size_t file = 0; file < saved.files.size(); ++file) {
      for (const Parameter* parameter : saved.files[file].parameters) {
        const int64_t stride = parameter->first_section.cols;
        const int64_t fitting = std::clamp<int64_t>(usual / stride, 1, parameter->rows);
        // The ranks' parts of a split parameter arrive side by side, so it is put together whole.
        const int64_t rows = is_split(*parameter, mesh) ? parameter->rows : fitting;
        for (int64_t first = 0; first < parameter->rows; first += rows)
          chunks_[saved.writers[file]].push_back(
              {saved.state, parameter, first, std::min(rows, parameter->rows - first)});
        largest = std::max(largest, rows * parameter->cols);
        at_a_time = std::max(at_a_time, round_up(fitting * stride, 2));
      }
    }
  }
  on_host_ = memory.take_host(Use::kCheckpoint, DType::kF32, largest);
  if (std::ranges::any_of(states_, [](const SavedState& saved) { return !saved.state->is_whole(); }))
    from_replicas_ = memory.take(Use::kCheckpoint, DType::kF32, at_a_time);
  if (const int ranks = mesh.tensor_parallel.count; ranks > 1) {
    parts_ = memory.take(Use::kCheckpoint, DType::kF32, ranks, at_a_time);
    host_parts_ = memory.take_host(Use::kCheckpoint, DType::kF32, ranks * at_a_time);
  }
}

int64_t Collector::own_elements() const {
  int64_t total = 0;
  for (const Chunk& chunk : chunks_[mesh_.world.index]) total += chunk.size();
  return total;
}

std::span<const float> Collector::next() {
  const int64_t size = run_round(on_host_.data<float>());
  backend_.synchronize();
  return {on_host_.data<float>(), static_cast<size_t>(size)};
}

void Collector::finish(float* to) {
  const size_t rounds = std::ranges::max_element(chunks_, {}, &std::vector<Chunk>::size)->size();
  while (round_ < rounds) {
    const int64_t size = run_round(to);
    if (to != nullptr) to += size;
  }
  backend_.synchronize();
  round_ = 0;
}

int64_t Collector::run_round(float* to) {
  int64_t mine = 0;
  for (int writer = 0; writer < mesh_.world.count; ++writer) {
    if (round_ >= chunks_[writer].size()) continue;
    const Chunk& chunk = chunks_[writer][round_];
    const Mesh theirs = Mesh::of(writer, mesh_.world.count, mesh_.tensor_parallel.count);
    const bool is_mine = writer == mesh_.world.index;
    if (is_split(*chunk.parameter, mesh_)) {
      collect_parts(chunk, theirs.data_parallel.index == mesh_.data_parallel.index, is_mine ? to : nullptr);
    } else if (theirs.tensor_parallel.index == mesh_.tensor_parallel.index) {
      collect_rows(chunk, is_mine ? to : nullptr);
    }
    if (is_mine) mine = chunk.size();
  }
  ++round_;
  return mine;
}

void Collector::collect_rows(const Chunk& chunk, float* to) {
  const Slot& slot = chunk.parameter->first_section;
  const Tensor rows =
      chunk.state->gather(slot.offset + chunk.first_row * slot.cols, chunk.rows * slot.cols, from_replicas_);
  const int64_t cols = chunk.parameter->cols;
  const int64_t run = slot.cols > cols ? cols : chunk.size();  // up to any padding
  for (int64_t done = 0, at = 0; to != nullptr && done < chunk.size(); done += run, at += slot.cols)
    backend_.copy(host_tensor(to + done, run), rows.elements(at, run));
}

void Collector::collect_parts(const Chunk& chunk, bool is_my_replica, float* to) {
  const Parameter& parameter = *chunk.parameter;
  const Group& ranks = mesh_.tensor_parallel;
  for (int64_t section = 0; section < parameter.sections; ++section) {
    const auto [offset, rows, cols] = parameter.local_part(section, 0).slot;  // no rank has more rows than the first
    for (int64_t done = 0, most = parts_.cols / cols; done < rows; done += most) {
      const int64_t count = std::min(most, rows - done);
      const Tensor own = chunk.state->gather(offset + done * cols, count * cols, from_replicas_);
      if (!is_my_replica) continue;
      const Tensor parts = parts_.matrix(ranks.count, count * cols);
      backend_.copy(parts.slice(ranks.index, 1), own);
      ranks.communicator->all_gather(parts).wait();
      if (to == nullptr) continue;

      backend_.copy(host_parts_.head(parts.size()), parts);
      backend_.synchronize();
      for (int rank = 0; rank < ranks.count; ++rank) {
        const LocalPart part = parameter.local_part(section, rank);
        for (int64_t row = 0; part.cols > 0 && row < std::min(count, part.slot.rows - done); ++row) {
          std::copy_n(host_parts_.data<float>() + (rank * count + row) * cols, part.cols,
                      to + (part.first_row + done + row) * parameter.cols + part.first_col);
        }
      }
    }
  }
}

}  // namespace trainer
