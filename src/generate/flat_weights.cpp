#include "generate/flat_weights.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"

namespace trainer {
namespace {

constexpr int64_t kChunk = 1 << 24;

}  // namespace

FlatWeights::FlatWeights(const ParameterTable& table, DType dtype, Backend& backend, Memory& memory)
    : table_(table),
      backend_(backend),
      flat_(memory.take(Use::kWeights, dtype, table.size())),
      unrounded_(memory.take(Use::kWeights, DType::kF32, dtype == DType::kF32 ? 0 : std::min(kChunk, table.size()))) {}

void FlatWeights::load(const PieceSource& source) {
  backend_.zero(flat_);  // for the padding
  std::vector<float> values;
  for (const Piece& piece : table_.pieces()) {
    for (int64_t band = 0; band < piece.bands; ++band) {
      const Window window = piece.window(band, 0);
      for (int64_t first = 0; first < window.slot.size(); first += kChunk) {
        values.resize(std::min(kChunk, window.slot.size() - first));
        read_window(source, piece, window, first, values);
        if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
          throw InputError("the tensor {} has values that are not finite", piece.name);
        }
        upload(window.slot.offset + first, values);
      }
    }
  }
}

void FlatWeights::upload(int64_t offset, std::span<const float> values) {
  const Tensor from = host_tensor(values.data(), std::ssize(values));
  const Tensor to = flat_.elements(offset, from.rows);
  if (unrounded_) {
    backend_.copy(unrounded_.head(from.rows), from);
    backend_.convert(to, unrounded_.head(from.rows));
  } else {
    backend_.copy(to, from);
  }
  backend_.synchronize();
}

}  // namespace trainer
