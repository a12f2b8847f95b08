#include "data/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace trainer {
namespace {

// Ids up to here are checked before training, and the rest as they are read.
constexpr int64_t kIdsCheckedAtStart = 1 << 24;

using Decode = int64_t (*)(const char*);

template <class T>
int64_t decode(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return static_cast<int64_t>(value);
}

struct ElementType {
  std::string_view name;
  int64_t size;
  Decode decode;
};

constexpr ElementType kElementTypes[] = {{"|u1", 1, decode<uint8_t>},  {"|i1", 1, decode<int8_t>},
                                         {"<u2", 2, decode<uint16_t>}, {"<i2", 2, decode<int16_t>},
                                         {"<u4", 4, decode<uint32_t>}, {"<i4", 4, decode<int32_t>},
                                         {"<u8", 8, decode<uint64_t>}, {"<i8", 8, decode<int64_t>}};

// The text between `open` and `close` after a key of the header, which is a Python dictionary.
std::string_view field(std::string_view header, std::string_view key, char open, std::string_view close) {
  const size_t at = header.find(key);
  const size_t first = at == std::string_view::npos ? at : header.find(open, at + key.size());
  if (first == std::string_view::npos) return {};
  return trimmed(header.substr(first + 1, header.find_first_of(close, first + 1) - first - 1));
}

class NpySource : public Source {
 public:
  NpySource(const fs::path& path, const Reading& reading) : name_(path.string()), file_(path), vocab_(reading.vocab) {
    const std::vector<int64_t> shape = read_header();
    if (shape.size() == 1) {
      samples_ = std::max<int64_t>(shape[0] - 1, 0) / reading.seq_len;
      stride_ = reading.seq_len;
      length_ = reading.seq_len + 1;
    } else {
      samples_ = shape[1] == 0 ? 0 : shape[0];
      stride_ = shape[1];
      length_ = std::min(shape[1], reading.seq_len + 1);
      if (length_ < stride_) {
        reading.notes.push_back(fmt::format("{}: data.seq_len cuts all {} from {} to {} ids", name_,
                                            counted(samples_, "row"), stride_, length_));
      }
    }
    const int64_t checked = std::min(std::ssize(elements_) / type_->size, kIdsCheckedAtStart);
    for (int64_t i = 0; i < checked; ++i) id_at(i);
  }

  int64_t size() const override { return samples_; }

  void append(int64_t index, Batch& batch) const override {
    std::vector<int32_t> ids(length_);
    for (int64_t i = 0; i < length_; ++i) ids[i] = id_at(index * stride_ + i);
    batch.add_row(ids, ids);
  }

  void identify(Hasher& hasher) const override { hasher.add(type_->name).add_sample_of(elements_); }

 private:
  [[noreturn]] void refuse(std::string_view why) const { throw InputError("{}: {}", name_, why); }

  std::vector<int64_t> read_header() {
    constexpr std::string_view kMagic = "\x93NUMPY";
    const std::string_view bytes = file_.bytes();
    if (!bytes.starts_with(kMagic) || bytes.size() < 12) refuse("not a NumPy file; write it with numpy.save");
    const bool first_version = bytes[kMagic.size()] == 1;
    const int64_t header_start = first_version ? 10 : 12;
    const int64_t header_size = first_version ? decode<uint16_t>(&bytes[8]) : decode<uint32_t>(&bytes[8]);
    if (header_start + header_size > std::ssize(bytes)) refuse("the file ends inside its header");
    const std::string_view header = bytes.substr(header_start, header_size);

    const std::string_view type_name = field(header, "'descr'", '\'', "'");
    type_ = std::ranges::find(kElementTypes, type_name, &ElementType::name);
    if (type_ == std::end(kElementTypes)) {
      refuse(fmt::format("token ids must be little-endian integers, not '{}'; convert them with astype(\"int32\")",
                         type_name.substr(0, 16)));
    }
    std::vector<int64_t> shape = read_shape(field(header, "'shape'", '(', ")"));
    if (shape.size() == 2 && field(header, "'fortran_order'", ':', ",}") != "False") {
      refuse("its rows are stored column by column; save numpy.ascontiguousarray of it");
    }

    elements_ = bytes.substr(header_start + header_size);
    int64_t needed = type_->size;
    for (const int64_t extent : shape) {
      if (__builtin_mul_overflow(needed, extent, &needed)) refuse("its shape is impossibly large");
    }
    if (needed != std::ssize(elements_)) {
      refuse(fmt::format("{}: its header promises {} bytes of ids, and {} follow",
                         needed > std::ssize(elements_) ? "truncated" : "more than one array", with_commas(needed),
                         with_commas(std::ssize(elements_))));
    }
    return shape;
  }

  std::vector<int64_t> read_shape(std::string_view text) const {
    std::vector<int64_t> shape;
    for (const std::string& part : split(text, ',')) {
      const std::string_view digits = trimmed(part);
      if (digits.empty()) continue;
      int64_t extent = -1;
      std::from_chars(digits.data(), digits.data() + digits.size(), extent);
      if (extent < 0) refuse("the shape in its header is broken");
      shape.push_back(extent);
    }
    if (shape.empty() || shape.size() > 2) {
      refuse(fmt::format("it has {} dimensions; a stream of tokens has one, and rows have two", shape.size()));
    }
    return shape;
  }

  int32_t id_at(int64_t index) const {
    const int64_t id = type_->decode(elements_.data() + index * type_->size);
    if (id < 0 || id >= vocab_) {
      refuse(fmt::format("element {} is the id {}, outside the model's vocabulary of {}", index, id, vocab_));
    }
    return static_cast<int32_t>(id);
  }

  std::string name_;
  MappedFile file_;
  int64_t vocab_;
  const ElementType* type_ = nullptr;
  std::string_view elements_;
  int64_t samples_ = 0;
  int64_t stride_ = 0;  // from one sample's first id to the next one's
  int64_t length_ = 0;  // ids in a sample
};

}  // namespace

std::unique_ptr<Source> open_npy(const fs::path& path, const Reading& reading) {
  return std::make_unique<NpySource>(path, reading);
}

}  // namespace trainer
