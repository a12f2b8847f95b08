#include "train/checkpoint/collector.h"

#include <algorithm>

namespace trainer {

Collector::Collector(const std::vector<SavedState>& states, const Group& replica, Backend& backend, Memory& memory)
    : replica_(replica), backend_(backend) {
  constexpr int64_t kElementsAtATime = 1 << 18;
  int64_t largest = 0;
  int64_t longest_row = 0;
  bool any_padded = false;
  for (const SavedState& saved : states) {
    for (const Piece& piece : saved.state->table().pieces()) {
      largest = std::max(largest, piece.size());
      longest_row = std::max(longest_row, piece.first_band.cols);
      any_padded |= piece.first_band.cols > piece.cols;
    }
  }
  if (replica.count > 1 || any_padded || !memory.is_host())
    whole_ = memory.take_host(Use::kCheckpoint, DType::kF32, largest);
  if (replica.count == 1) return;
  const int64_t from_each = std::clamp(largest / replica.count, longest_row, std::max(longest_row, kElementsAtATime));
  on_device_ = memory.take(Use::kCheckpoint, DType::kF32, replica.count, from_each);
  on_host_ = memory.take_host(Use::kCheckpoint, DType::kF32, replica.count * from_each);
}

void Collector::collect(const Piece& piece, const Tensor& flat, std::span<float> to) {
  if (replica_.count > 1 && piece.split != Split::kNone) {
    for (int64_t band = 0; band < piece.bands; ++band) collect_parts(piece, band, flat, to);
  } else if (!to.empty()) {
    const int64_t run = piece.first_band.cols > piece.cols ? piece.cols : piece.size();  // up to any padding
    for (int64_t done = 0, at = piece.first_band.offset; done < piece.size();
         done += run, at += piece.first_band.cols) {
      backend_.copy(host_tensor(&to[done], run), flat.elements(at, run));
    }
  }
}

void Collector::collect_parts(const Piece& piece, int64_t band, const Tensor& flat, std::span<float> to) {
  const auto [offset, rows, cols] = piece.window(band, 0).slot;  // no rank has more rows than the first
  for (int64_t done = 0, most = on_device_.cols / cols; done < rows; done += most) {
    const int64_t count = std::min(most, rows - done);
    const Tensor parts = on_device_.matrix(replica_.count, count * cols);
    backend_.copy(parts.slice(replica_.index, 1), flat.elements(offset + done * cols, count * cols));
    replica_.communicator->all_gather(parts);
    replica_.communicator->join();
    if (to.empty()) continue;

    backend_.copy(on_host_.head(parts.size()), parts);
    backend_.synchronize();
    for (int rank = 0; rank < replica_.count; ++rank) {
      const Window window = piece.window(band, rank);
      for (int64_t row = 0; window.cols > 0 && row < std::min(count, window.slot.rows - done); ++row) {
        std::copy_n(on_host_.data<float>() + (rank * count + row) * cols, window.cols,
                    &to[(window.first_row + done + row) * piece.cols + window.first_col]);
      }
    }
  }
}

std::span<const float> Collector::view(const Piece& piece, const Tensor& flat) {
  const Tensor place = whole_ ? whole_ : flat.elements(piece.first_band.offset, piece.size());
  const std::span<float> values(place.data<float>(), piece.size());
  if (whole_) collect(piece, flat, values);
  backend_.synchronize();
  return values;
}

}  // namespace trainer
