#include "model/parameters.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"
#include "base/random.h"

namespace trainer {

std::vector<int64_t> Piece::saved_shape() const {
  if (form == Form::kVector) return {slot.rows};
  if (form == Form::kMatrix) return {slot.rows, slot.cols};
  return {slot.cols, slot.rows};
}

Slot ParameterTable::add(std::vector<Piece> pieces, int64_t padded_rows) {
  pad_to(8);  // 16 bytes in bf16
  Slot whole{.offset = size_, .cols = pieces.front().slot.cols};
  for (Piece& piece : pieces) {
    piece.slot.offset = whole.offset + whole.size();
    whole.rows += piece.slot.rows;
    pieces_.push_back(std::move(piece));
  }
  whole.rows = std::max(whole.rows, padded_rows);
  size_ += whole.size();
  return whole;
}

int ParameterTable::close_bucket(bool decays) {
  pad_to(granule_);
  const int64_t first = buckets_.empty() ? 0 : buckets_.back().first + buckets_.back().size;
  buckets_.push_back({first, size_ - first, decays});
  return static_cast<int>(buckets_.size()) - 1;
}

void ParameterTable::pad_to(int64_t multiple) {
  const int64_t padded = round_up(size_, multiple);
  if (padded > size_) gaps_.push_back({.offset = size_, .rows = padded - size_});
  size_ = padded;
}

void draw_initial_values(uint64_t seed, const Piece& piece, int64_t first, std::span<float> values) {
  if (piece.deviation == 0) {
    std::ranges::fill(values, piece.mean);
    return;
  }
  uint64_t key = random_key(seed, Purpose::kInitialWeights);
  for (const char letter : piece.name) key = random_bits(key, letter);
  const int64_t end = first + std::ssize(values);

  // Box and Muller's transform gives two values a draw. It is done in double precision so that the last-place
  // differences between maths libraries all but vanish in the rounding to fp32.
#pragma omp parallel for schedule(static)
  for (int64_t pair = first / 2; pair < ceil_div(end, 2); ++pair) {
    const uint64_t bits = random_bits(key, pair);
    const double radius = piece.deviation * std::sqrt(-2 * std::log(static_cast<double>((bits >> 32) + 1) * 0x1p-32));
    const double angle = 2 * std::numbers::pi * 0x1p-32 * static_cast<double>(bits & 0xffffffff);
    const double drawn[] = {radius * std::cos(angle), radius * std::sin(angle)};
    for (int64_t i = std::max(2 * pair, first); i < std::min(2 * pair + 2, end); ++i) {
      values[i - first] = static_cast<float>(piece.mean + drawn[i % 2]);
    }
  }
}

}  // namespace trainer
