// Some of a data set's rows, as a source of their own.
#include <algorithm>

#include "data/dataset.h"
#include "storage/numbers.h"

namespace trainer {
namespace {

class Selection final : public Source {
 public:
  Selection(Dataset rows, std::vector<int64_t> listed, bool is_complement)
      : rows_(std::move(rows)), listed_(std::move(listed)), is_complement_(is_complement) {
    if (is_complement_ || !rows_.shard_starts().empty()) std::ranges::sort(listed_);
  }

  int64_t size() const override { return is_complement_ ? rows_.size() - std::ssize(listed_) : std::ssize(listed_); }
  void append(int64_t index, Batch& batch) const override { rows_.append(row_of(index), batch); }
  bool has_target(int64_t index) const override { return rows_.has_target(row_of(index)); }
  Row read(int64_t index) const override { return rows_.read(row_of(index)); }
  int64_t tokens_in(int64_t index) const override { return rows_.tokens_in(row_of(index)); }
  std::optional<int64_t> common_length() const override { return rows_.common_length(); }
  bool knows_lengths() const override { return rows_.knows_lengths(); }
  bool is_truncated(int64_t index) const override { return rows_.is_truncated(row_of(index)); }
  void identify(Hasher& hasher) const override { rows_.identify(hasher.add(size()).add(raw_bytes(listed_))); }
  void add_unhashed(std::vector<UnhashedData>& parts) const override { rows_.add_unhashed(parts); }
  void add_files_of(int64_t index, WatchedFiles& files) const override { rows_.add_files_of(row_of(index), files); }
  void cancel() const override { rows_.cancel(); }

  std::vector<int64_t> shard_starts() const override {
    std::vector<int64_t> starts = rows_.shard_starts();
    for (int64_t& start : starts) {
      const int64_t listed_before = std::ranges::lower_bound(listed_, start) - listed_.begin();
      start = is_complement_ ? start - listed_before : listed_before;
    }
    return starts;
  }

  void prefetch(const std::vector<int64_t>& indices) const override {
    std::vector<int64_t> rows = indices;
    for (int64_t& index : rows) index = row_of(index);
    rows_.prefetch(rows);
  }

 private:
  int64_t row_of(int64_t index) const {
    if (!is_complement_) return listed_[index];
    // A listed row comes earlier if no more than `index` of the others lie before it.
    const auto is_earlier = [&](const int64_t& row) { return row - (&row - listed_.data()) <= index; };
    return index + (std::ranges::partition_point(listed_, is_earlier) - listed_.begin());
  }

  Dataset rows_;
  std::vector<int64_t> listed_;
  bool is_complement_;
};

}  // namespace

Dataset only_rows(const Dataset& rows, std::vector<int64_t> listed) {
  return Dataset(std::make_shared<Selection>(rows, std::move(listed), /*is_complement=*/false));
}

Dataset without_rows(const Dataset& rows, std::vector<int64_t> listed) {
  return listed.empty() ? rows : Dataset(std::make_shared<Selection>(rows, std::move(listed), /*is_complement=*/true));
}

}  // namespace trainer
