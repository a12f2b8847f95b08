#include "data/rows.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "data/jsonl.h"

namespace trainer {
namespace {

struct Row {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;

  // Cuts it to `length` ids, and says whether that took any away.
  bool cut(size_t length) {
    if (ids.size() <= length) return false;
    ids.resize(length);
    labels.resize(length);
    return true;
  }

  bool has_target() const {
    return !labels.empty() && std::any_of(labels.begin() + 1, labels.end(), [](int32_t id) { return id != kNoTarget; });
  }
};

class RowSource : public Source {
 public:
  RowSource(const fs::path& path, const Reading& reading)
      : file_(path), length_(reading.seq_len + 1), vocab_(reading.vocab) {
    int64_t shortened = 0;
    int64_t without_target = 0;
    for (auto offset = file_.first(); offset; offset = file_.next(*offset)) {
      offsets_.push_back(*offset);
      Row row = read(*offset);
      shortened += row.cut(length_) ? 1 : 0;
      without_target += row.has_target() ? 0 : 1;
    }
    if (shortened + without_target > 0) {
      reading.notes.push_back(fmt::format("{}: of {}, data.seq_len shortens {}, and {} left without a target",
                                          path.string(), counted(std::ssize(offsets_), "row"), with_commas(shortened),
                                          with_commas(without_target) + (without_target == 1 ? " is" : " are")));
    }
  }

  int64_t size() const override { return std::ssize(offsets_); }

  void append(int64_t index, Batch& batch) const override {
    Row row = read(offsets_[index]);
    row.cut(length_);
    batch.add_row(row.ids, row.labels);
  }

  void identify(Hasher& hasher) const override { hasher.add_sample_of(file_.bytes()); }

 private:
  Row read(int64_t offset) const {
    const JsonlRecord record = file_.read(offset);
    if (!record.input_ids) file_.refuse(offset, "it has no \"input_ids\", as the file's first record has");
    const std::vector<int64_t>& ids = *record.input_ids;
    const auto expect_length = [&](const std::optional<std::vector<int64_t>>& list, std::string_view name) {
      if (list && list->size() != ids.size()) {
        file_.refuse(offset, fmt::format("\"{}\" has {} entries and \"input_ids\" {}", name, list->size(), ids.size()));
      }
    };
    expect_length(record.labels, "labels");
    expect_length(record.attention_mask, "attention_mask");
    const auto checked = [&](int64_t id, std::string_view name) {
      if (id < 0 || id >= vocab_) {
        file_.refuse(offset, fmt::format("\"{}\" holds {}, outside the model's vocabulary of {}", name, id, vocab_));
      }
      return static_cast<int32_t>(id);
    };

    Row row;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (record.attention_mask && (*record.attention_mask)[i] == 0) continue;
      const int64_t label = record.labels ? (*record.labels)[i] : ids[i];
      row.ids.push_back(checked(ids[i], "input_ids"));
      row.labels.push_back(label == kNoTarget ? kNoTarget : checked(label, "labels"));
    }
    return row;
  }

  JsonlFile file_;
  size_t length_;
  int64_t vocab_;
  std::vector<int64_t> offsets_;
};

}  // namespace

std::unique_ptr<Source> open_rows(const fs::path& path, const Reading& reading) {
  return std::make_unique<RowSource>(path, reading);
}

}  // namespace trainer
