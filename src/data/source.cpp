#include "data/source.h"

#include "base/random.h"

namespace trainer {

std::vector<int64_t> TokenSource::typical_rows(int64_t count) const { return spread_over(0, size(), count); }

Row TokenSource::read(int64_t index) const {
  Row row = whole_row(index);
  row.cut_to(seq_len_);
  return row;
}

void TokenSource::append(int64_t index, Batch& batch) const {
  batch.add({});
  batch.extend(read(index));
}

std::vector<int64_t> spread_over(int64_t first, int64_t end, int64_t count) {
  count = std::min(count, end - first);
  const auto start_of = [&](int64_t part) { return first + (end - first) * part / count; };
  std::vector<int64_t> numbers(count);
  // Not each part's first, since data may repeat with that very period.
  for (int64_t part = 0; part < count; ++part)
    numbers[part] = start_of(part) + static_cast<int64_t>(mix64(part) % (start_of(part + 1) - start_of(part)));
  return numbers;
}

}  // namespace trainer
