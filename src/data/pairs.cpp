#include "data/pairs.h"

#include "base/error.h"
#include "base/progress.h"
#include "base/text.h"

namespace trainer {
namespace {

constexpr int64_t kPairsPerReport = 4096;

class Pairs final : public Source {
 public:
  explicit Pairs(std::shared_ptr<const TokenSource> rows) : rows_(std::move(rows)) {}

  int64_t size() const override { return rows_->size() / 2; }
  void append(int64_t index, Batch& batch) const override {
    batch.add({});
    batch.extend(read(index));
  }
  bool has_target(int64_t index) const override {
    return rows_->has_target(2 * index) && rows_->has_target(2 * index + 1);
  }
  Row read(int64_t index) const override {
    Row both = rows_->read(2 * index);
    const Row rejected = rows_->read(2 * index + 1);
    both.starts = {static_cast<int32_t>(both.ids.size())};
    both.ids.insert(both.ids.end(), rejected.ids.begin(), rejected.ids.end());
    both.labels.insert(both.labels.end(), rejected.labels.begin(), rejected.labels.end());
    return both;
  }
  int64_t tokens_in(int64_t index) const override {
    return rows_->tokens_in(2 * index) + rows_->tokens_in(2 * index + 1);
  }
  bool knows_lengths() const override { return true; }
  bool is_truncated(int64_t index) const override {
    return rows_->is_truncated(2 * index) || rows_->is_truncated(2 * index + 1);
  }
  void identify(Hasher& hasher) const override { rows_->identify(hasher); }

 private:
  std::shared_ptr<const TokenSource> rows_;
};

// As the model sees them. Those without a target are counted where they are left out.
bool has_equal_answers(const TokenSource& rows, int64_t pair) {
  if (rows.tokens_in(2 * pair) != rows.tokens_in(2 * pair + 1)) return false;
  const Row chosen = rows.read(2 * pair);
  return chosen.targets() > 0 && chosen.ids == rows.read(2 * pair + 1).ids;
}

}  // namespace

std::shared_ptr<const Source> as_pairs(std::shared_ptr<const TokenSource> rows, const std::string& name,
                                       std::vector<std::string>& notes) {
  const int64_t pairs = rows->size() / 2;
  ProgressReport progress("comparing the answers of " + counted(pairs, "pair"), pairs);
  int64_t equal = 0, first_equal = 0;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (has_equal_answers(*rows, pair) && equal++ == 0) first_equal = pair;
    if (pair % kPairsPerReport == 0) progress.reach(pair);
  }
  if (equal > 0) {
    notes.push_back(
        fmt::format("{}: in {} of {}, first in record {}, the two answers are equal as far as data.seq_len reaches, "
                    "and so teach no "
                    "preference",
                    name, with_commas(equal), counted(pairs, "pair"), with_commas(first_equal + 1)));
  }
  return std::make_shared<Pairs>(std::move(rows));
}

Dataset without_empty_answers(const Dataset& pairs, const std::string& name, std::vector<std::string>& notes) {
  ProgressReport progress("measuring " + counted(pairs.size(), "pair"), pairs.size());
  std::vector<int64_t> empty;
  for (int64_t index = 0; index < pairs.size(); ++index) {
    if (pairs.is_truncated(index) && !pairs.has_target(index)) empty.push_back(index);
    if (index % kPairsPerReport == 0) progress.reach(index);
  }
  if (empty.empty()) return pairs;
  if (std::ssize(empty) == pairs.size())
    throw InputError("data.seq_len: the prompt of every pair in {} fills it, which leaves no answer", name);
  notes.push_back(fmt::format("{}: dropped {} of {}, since data.seq_len leaves nothing of an answer", name,
                              with_commas(std::ssize(empty)), counted(pairs.size(), "pair")));
  return without_rows(pairs, std::move(empty));
}

Batch as_rows(const Batch& pairs) {
  Batch rows;
  for (int64_t index = 0; index < pairs.size(); ++index) {
    const Batch::Sample pair = pairs[index];
    const size_t of_rejected = pair.ids.empty() ? 0 : pair.positions.back() + 1;
    rows.add(pair.part(0, pair.ids.size() - of_rejected));
    rows.add(pair.part(pair.ids.size() - of_rejected, of_rejected));
  }
  return rows;
}

}  // namespace trainer
