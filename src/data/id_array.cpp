#include "data/id_array.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace trainer {
namespace {

template <class T>
constexpr IdType id_type(std::string_view name) {
  return {name, sizeof(T), [](const char* bytes) { return static_cast<int64_t>(load<T>(bytes)); }};
}

constexpr IdType kIdTypes[] = {id_type<uint8_t>("|u1"),  id_type<int8_t>("|i1"),   id_type<uint16_t>("<u2"),
                               id_type<int16_t>("<i2"),  id_type<uint32_t>("<u4"), id_type<int32_t>("<i4"),
                               id_type<uint64_t>("<u8"), id_type<int64_t>("<i8")};

class IdSource final : public TokenSource {
 public:
  IdSource(IdArray array, const Reading& reading) : array_(std::move(array)), vocab_(reading.vocab) {
    const int64_t ids = std::ssize(array_.bytes) / array_.type->size;
    stride_ = array_.row_length.value_or(reading.seq_len);
    length_ = std::min(array_.row_length.value_or(INT64_MAX), reading.seq_len + 1);
    rows_ = ids == 0 ? 0 : (array_.row_length ? ids : ids - 1) / stride_;
    if (length_ < stride_) {
      reading.notes.push_back(fmt::format("{}: data.seq_len cuts all {} from {} to {} ids", array_.origin,
                                          counted(rows_, "row"), stride_, length_));
    }
    for (int64_t i = 0; i < std::min(ids, reading.ids_to_check); ++i) id_at(i);
  }

  int64_t size() const override { return rows_; }
  int64_t tokens_in(int64_t /*index*/) const override { return length_ - 1; }

  Row read(int64_t index) const override {
    std::vector<int32_t> ids(length_);
    for (int64_t i = 0; i < length_; ++i) ids[i] = id_at(index * stride_ + i);
    return {ids, ids};
  }

  void identify(Hasher& hasher) const override {
    hasher.add(array_.type->name).add_sample_of(array_.digest.empty() ? array_.bytes : array_.digest);
  }

 private:
  int32_t id_at(int64_t index) const {
    const int64_t id = array_.type->decode(array_.bytes.data() + index * array_.type->size);
    if (id < 0 || id >= vocab_) {
      array_.refuse(fmt::format("element {} is the id {}, outside the model's vocabulary of {}", index, id, vocab_));
    }
    return static_cast<int32_t>(id);
  }

  IdArray array_;
  int64_t vocab_;
  int64_t rows_;
  int64_t stride_;  // from one row's first id to the next one's
  int64_t length_;  // ids in a row
};

}  // namespace

const IdType* IdType::named(std::string_view name) {
  const IdType* found = std::ranges::find(kIdTypes, name, &IdType::name);
  return found == std::end(kIdTypes) ? nullptr : found;
}

void IdArray::refuse(std::string_view why) const { throw InputError("{}: {}", origin, why); }

void IdArray::require_count(uint64_t count, std::string_view promiser) const {
  const uint64_t found = bytes.size() / type->size;
  if (count == found && bytes.size() % type->size == 0) return;
  refuse(fmt::format("{}: {} promises {} ids of {} bytes, and there are {}", count > found ? "truncated" : "too long",
                     promiser, count, type->size, counted(std::ssize(bytes), "byte")));
}

std::unique_ptr<Source> open_ids(IdArray array, const Reading& reading) {
  return std::make_unique<IdSource>(std::move(array), reading);
}

}  // namespace trainer
