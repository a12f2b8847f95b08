#include "data/mds_rows.h"

#include "base/error.h"
#include "data/mds_source.h"
#include "data/record.h"

namespace trainer {
namespace {

class MdsRows final : public MdsSource<TokenSource> {
 public:
  MdsRows(std::shared_ptr<const MdsReader> mds, const Reading& reading)
      : MdsSource(std::move(mds)), seq_len_(reading.seq_len), vocab_(reading.vocab) {
    const Row first = whole_row(0);
    first_ids_ = first.ids;
    // Counting all that are cut would mean reading every shard. Pretraining data has rows of one length.
    if (const int64_t tokens = first.tokens(); tokens > seq_len_) {
      reading.notes.push_back(fmt::format("{}: data.seq_len cuts its {} ids to {}, and any other long row likewise",
                                          reader().read(0).place(), tokens + 1, seq_len_ + 1));
    }
  }

  // An index without hashes is the same for all data sets of one shape.
  void identify(Hasher& hasher) const override {
    reader().identify(hasher);
    for (const int32_t id : first_ids_) hasher.add(id);
  }

  Row read(int64_t index) const override {
    Row row = whole_row(index);
    row.cut_to(seq_len_);
    return row;
  }

 private:
  Row whole_row(int64_t index) const {
    const MdsSample sample = reader().read(index);
    return at_place([&] { return sample.place(); }, [&] { return Record::of(sample).row(vocab_); });
  }

  int64_t seq_len_;
  int64_t vocab_;
  std::vector<int32_t> first_ids_;
};

}  // namespace

std::unique_ptr<Source> open_mds_rows(std::shared_ptr<const MdsReader> mds, const Reading& reading) {
  return std::make_unique<MdsRows>(std::move(mds), reading);
}

}  // namespace trainer
