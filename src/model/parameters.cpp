#include "model/parameters.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"
#include "base/random.h"

namespace trainer {

std::vector<int64_t> Piece::saved_shape() const {
  if (form == Form::kVector) return {rows};
  if (form == Form::kMatrix) return {rows, cols};
  return {cols, rows};
}

Window Piece::window(int64_t band, int rank) const {
  const int64_t skipped_rows = split == Split::kRows ? rank * first_band.rows : 0;
  const int64_t skipped_cols = split == Split::kColumns ? rank * first_band.cols : 0;
  const int64_t own_rows = std::clamp<int64_t>(rows / bands - skipped_rows, 0, first_band.rows);
  return {{first_band.offset + band * first_band.size(), own_rows, first_band.cols},
          band * rows / bands + skipped_rows,
          skipped_cols,
          std::clamp<int64_t>(cols - skipped_cols, 0, first_band.cols)};
}

Slot ParameterTable::add(std::vector<Piece> pieces, int64_t multiple) {
  pad_to(8);  // 16 bytes in bf16
  Slot whole{.offset = size_};
  for (Piece& piece : pieces) {
    const auto part_of = [&](int64_t size, Split along) {
      if (piece.split == along) return round_up(ceil_div(size, ranks_), multiple);
      const bool exists = along == Split::kRows || piece.form != Piece::Form::kVector;
      return piece.split == Split::kNone && exists ? round_up(size, multiple) : size;
    };
    whole.cols = part_of(piece.cols, Split::kColumns);
    piece.first_band = {whole.offset + whole.size(), part_of(piece.rows / piece.bands, Split::kRows), whole.cols};
    whole.rows += piece.bands * piece.first_band.rows;
    pieces_.push_back(std::move(piece));
  }
  size_ += whole.size();
  return whole;
}

void ParameterTable::close_bucket(bool decays, Sharing sharing) {
  pad_to(granule_);
  const int64_t first = buckets_.empty() ? 0 : buckets_.back().first + buckets_.back().size;
  if (size_ > first) buckets_.push_back({first, size_ - first, decays, sharing});
}

std::vector<Slot> ParameterTable::stretches_where(const PieceFilter& wanted) const {
  std::vector<Slot> stretches;
  for (auto first = std::ranges::find_if(pieces_, wanted); first != pieces_.end();) {
    const auto end = std::find_if_not(first, pieces_.end(), wanted);
    const int64_t offset = first->first_band.offset;
    stretches.push_back({offset, (end == pieces_.end() ? size_ : end->first_band.offset) - offset});
    first = std::find_if(end, pieces_.end(), wanted);
  }
  return stretches;
}

int64_t ParameterTable::count_parameters() const {
  int64_t count = 0;
  for (const Piece& piece : pieces_) count += piece.size();
  return count;
}

void ParameterTable::pad_to(int64_t multiple) {
  const int64_t padded = round_up(size_, multiple);
  if (padded > size_) gaps_.push_back({.offset = size_, .rows = padded - size_});
  size_ = padded;
}

void read_window(const PieceSource& source, const Piece& piece, const Window& window, int64_t first,
                 std::span<float> values) {
  const int64_t cols = window.slot.cols;
  if (window.cols == cols && cols == piece.cols) return source(piece, window.first_row * cols + first, values);
  const int64_t end = first + std::ssize(values);
  const int64_t top = first / cols;
  std::vector<float> rows((ceil_div(end, cols) - top) * piece.cols);
  source(piece, (window.first_row + top) * piece.cols, rows);
  std::ranges::fill(values, 0.0F);
  for (int64_t row = top; row * cols < end; ++row) {
    for (int64_t at = std::max(first, row * cols); at < std::min(end, row * cols + window.cols); ++at) {
      values[at - first] = rows[(row - top) * piece.cols + window.first_col + at - row * cols];
    }
  }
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
