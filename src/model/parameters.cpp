#include "model/parameters.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "base/arithmetic.h"
#include "base/random.h"

namespace trainer {

std::vector<int64_t> Parameter::saved_shape() const {
  if (form == Form::kVector) return {rows};
  if (form == Form::kMatrix) return {rows, cols};
  return {cols, rows};
}

Slot Parameter::local_slot() const {
  return {first_section.offset, first_section.rows / first_share * (sections - 1 + first_share), first_section.cols};
}

LocalPart Parameter::local_part(int64_t section, int rank) const {
  // In shares, of which each later section is one.
  const int64_t start = section == 0 ? 0 : section - 1 + first_share;
  const int64_t length = section == 0 ? first_share : 1;
  const int64_t share = rows / (sections - 1 + first_share);
  const int64_t local_share = first_section.rows / first_share;
  const int64_t skipped_rows = split == Split::kRows ? rank * length * local_share : 0;
  const int64_t skipped_cols = split == Split::kColumns ? rank * first_section.cols : 0;
  const int64_t own_rows = std::clamp<int64_t>(length * share - skipped_rows, 0, length * local_share);
  return {{first_section.offset + start * local_share * first_section.cols, own_rows, first_section.cols},
          start * share + skipped_rows,
          skipped_cols,
          std::clamp<int64_t>(cols - skipped_cols, 0, first_section.cols)};
}

Slot ParameterTable::add(std::vector<Parameter> parameters, int64_t multiple) {
  pad_to(8);  // 16 bytes in bf16
  Slot whole{.offset = size_};
  for (Parameter& parameter : parameters) {
    const auto part_of = [&](int64_t size, Split along) {
      if (parameter.split == along) return round_up(ceil_div(size, ranks_), multiple);
      const bool exists = along == Split::kRows || parameter.form != Parameter::Form::kVector;
      return parameter.split == Split::kNone && exists ? round_up(size, multiple) : size;
    };
    whole.cols = std::max(part_of(parameter.cols, Split::kColumns), parameter.least_cols);
    const int64_t share = parameter.rows / (parameter.sections - 1 + parameter.first_share);
    const int64_t rows = std::max(part_of(share * parameter.first_share, Split::kRows), parameter.least_rows);
    parameter.first_section = {whole.offset + whole.size(), rows, whole.cols};
    whole.rows += parameter.local_slot().rows;
    parameters_.push_back(parameter);
    top_layer_ = std::max(top_layer_, parameter.layer);
  }
  add_to_dense_layer(parameters, whole);
  size_ += whole.size();
  return whole;
}

void ParameterTable::add_to_dense_layer(const std::vector<Parameter>& stacked, const Slot& slot) {
  const Parameter& first = stacked.front();
  const std::string module = first.name.substr(0, first.name.rfind('.'));
  if (first.role == Parameter::Role::kDenseWeight) {
    dense_layers_.push_back({module, first.layer, 0, first.cols, slot});
    for (const Parameter& each : stacked) dense_layers_.back().outputs += each.rows;
  } else if (first.role == Parameter::Role::kDenseBias) {
    std::ranges::find(dense_layers_, module, &DenseLayer::name)->bias = slot;
  }
}

void ParameterTable::close_bucket(UnitId unit, Sharing sharing) {
  pad_to(granule_);
  const int64_t first = buckets_.empty() ? 0 : buckets_.back().first + buckets_.back().size;
  if (size_ > first) buckets_.push_back({first, size_ - first, unit, sharing, std::exchange(top_layer_, 0)});
}

std::vector<UnitId> ParameterTable::units() const {
  std::vector<UnitId> units;
  for (const Bucket& bucket : buckets_) {
    if (units.empty() || units.back() != bucket.unit) units.push_back(bucket.unit);
  }
  return units;
}

UnitExtent ParameterTable::extent_of(UnitId unit) const {
  UnitExtent extent;
  for (size_t i = 0; i < buckets_.size(); ++i) {
    const Bucket& bucket = buckets_[i];
    if (bucket.unit != unit) continue;
    extent = {bucket.first - extent.size, extent.size + bucket.size, i + 1,
              std::max(extent.top_layer, bucket.top_layer)};
  }
  return extent;
}

std::vector<Slot> ParameterTable::stretches_where(const ParameterFilter& wanted) const {
  std::vector<Slot> stretches;
  for (auto first = std::ranges::find_if(parameters_, wanted); first != parameters_.end();) {
    const auto end = std::find_if_not(first, parameters_.end(), wanted);
    const int64_t offset = first->first_section.offset;
    stretches.push_back({offset, (end == parameters_.end() ? size_ : end->first_section.offset) - offset});
    first = std::find_if(end, parameters_.end(), wanted);
  }
  return stretches;
}

int64_t ParameterTable::count_parameters() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) count += parameter.size();
  return count;
}

void ParameterTable::pad_to(int64_t multiple) {
  const int64_t padded = round_up(size_, multiple);
  if (padded > size_) gaps_.push_back({.offset = size_, .rows = padded - size_});
  size_ = padded;
}

void read_local_part(const ParameterSource& source, const Parameter& parameter, const LocalPart& part, int64_t first,
                     std::span<float> values) {
  const int64_t cols = part.slot.cols;
  if (part.cols == cols && cols == parameter.cols) return source(parameter, part.first_row * cols + first, values);
  const int64_t end = first + std::ssize(values);
  const int64_t top = first / cols;
  std::vector<float> rows((ceil_div(end, cols) - top) * parameter.cols);
  source(parameter, (part.first_row + top) * parameter.cols, rows);
  std::ranges::fill(values, 0.0F);
  for (int64_t row = top; row * cols < end; ++row) {
    for (int64_t at = std::max(first, row * cols); at < std::min(end, row * cols + part.cols); ++at) {
      values[at - first] = rows[(row - top) * parameter.cols + part.first_col + at - row * cols];
    }
  }
}

void draw_initial_values(uint64_t seed, const Parameter& parameter, int64_t first, std::span<float> values) {
  if (parameter.deviation == 0 && parameter.bound == 0) {
    std::ranges::fill(values, parameter.mean);
    return;
  }
  uint64_t key = random_key(seed, Purpose::kInitialWeights);
  for (const char letter : parameter.name) key = random_bits(key, letter);
  const int64_t end = first + std::ssize(values);
  if (parameter.bound > 0) {
    for (int64_t i = first; i < end; ++i)
      values[i - first] = parameter.bound * (static_cast<float>(random_bits(key, i) >> 40) * 0x1p-23F - 1);
    return;
  }

  // Box and Muller's transform gives two values a draw. It is done in double precision so that the last-place
  // differences between maths libraries all but vanish in the rounding to fp32.
#pragma omp parallel for schedule(static)
  for (int64_t pair = first / 2; pair < ceil_div(end, 2); ++pair) {
    const uint64_t bits = random_bits(key, pair);
    const double radius =
        parameter.deviation * std::sqrt(-2 * std::log(static_cast<double>((bits >> 32) + 1) * 0x1p-32));
    const double angle = 2 * std::numbers::pi * 0x1p-32 * static_cast<double>(bits & 0xffffffff);
    const double drawn[] = {radius * std::cos(angle), radius * std::sin(angle)};
    for (int64_t i = std::max(2 * pair, first); i < std::min(2 * pair + 2, end); ++i) {
      values[i - first] = static_cast<float>(parameter.mean + drawn[i % 2]);
    }
  }
}

}  // namespace trainer
