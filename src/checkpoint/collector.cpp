#include "checkpoint/collector.h"

#include <algorithm>

namespace trainer {

Collector::Collector(const std::vector<SavedState>& states, const Group& replica, Backend& backend, Memory& memory)
    : replica_(replica), backend_(backend) {
  constexpr int64_t kElementsAtATime = 1 << 18;
  int64_t largest = 0;
  int64_t longest_row = 0;
  bool any_padded = false;
  for (const SavedState& saved : states) {
    for (const Parameter& parameter : saved.state->table().parameters()) {
      largest = std::max(largest, parameter.size());
      longest_row = std::max(longest_row, parameter.first_section.cols);
      any_padded |= parameter.first_section.cols > parameter.cols;
    }
  }
  if (replica.count > 1 || any_padded || !memory.is_host())
    whole_ = memory.take_host(Use::kCheckpoint, DType::kF32, largest);
  if (replica.count == 1) return;
  const int64_t from_each = std::clamp(largest / replica.count, longest_row, std::max(longest_row, kElementsAtATime));
  on_device_ = memory.take(Use::kCheckpoint, DType::kF32, replica.count, from_each);
  on_host_ = memory.take_host(Use::kCheckpoint, DType::kF32, replica.count * from_each);
}

void Collector::collect(const Parameter& parameter, const Tensor& flat, std::span<float> to) {
  if (replica_.count > 1 && parameter.split != Split::kNone) {
    for (int64_t section = 0; section < parameter.sections; ++section) collect_parts(parameter, section, flat, to);
  } else if (!to.empty()) {
    const int64_t run =
        parameter.first_section.cols > parameter.cols ? parameter.cols : parameter.size();  // up to any padding
    for (int64_t done = 0, at = parameter.first_section.offset; done < parameter.size();
         done += run, at += parameter.first_section.cols) {
      backend_.copy(host_tensor(&to[done], run), flat.elements(at, run));
    }
  }
}

void Collector::collect_parts(const Parameter& parameter, int64_t section, const Tensor& flat, std::span<float> to) {
  const auto [offset, rows, cols] = parameter.local_part(section, 0).slot;  // no rank has more rows than the first
  for (int64_t done = 0, most = on_device_.cols / cols; done < rows; done += most) {
    const int64_t count = std::min(most, rows - done);
    const Tensor parts = on_device_.matrix(replica_.count, count * cols);
    backend_.copy(parts.slice(replica_.index, 1), flat.elements(offset + done * cols, count * cols));
    replica_.communicator->all_gather(parts).wait();
    if (to.empty()) continue;

    backend_.copy(on_host_.head(parts.size()), parts);
    backend_.synchronize();
    for (int rank = 0; rank < replica_.count; ++rank) {
      const LocalPart part = parameter.local_part(section, rank);
      for (int64_t row = 0; part.cols > 0 && row < std::min(count, part.slot.rows - done); ++row) {
        std::copy_n(on_host_.data<float>() + (rank * count + row) * cols, part.cols,
                    &to[(part.first_row + done + row) * parameter.cols + part.first_col]);
      }
    }
  }
}

std::span<const float> Collector::view(const Parameter& parameter, const Tensor& flat) {
  const Tensor place = whole_ ? whole_ : flat.elements(parameter.first_section.offset, parameter.size());
  const std::span<float> values(place.data<float>(), parameter.size());
  if (whole_) collect(parameter, flat, values);
  backend_.synchronize();
  return values;
}

}  // namespace trainer
