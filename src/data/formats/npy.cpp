#include "data/formats/npy.h"

#include <charconv>

#include "base/error.h"
#include "base/text.h"
#include "data/formats/id_array.h"

namespace trainer {
namespace {

constexpr size_t kLongestHeader = 1 << 20;

// The text between `open` and `close` after a key of the header, which is a Python dictionary.
std::string_view field(std::string_view header, std::string_view key, char open, std::string_view close) {
  const size_t at = header.find(key);
  const size_t first = at == std::string_view::npos ? at : header.find(open, at + key.size());
  if (first == std::string_view::npos) return {};
  return trimmed(header.substr(first + 1, header.find_first_of(close, first + 1) - first - 1));
}

std::vector<int64_t> read_shape(std::string_view text) {
  std::vector<int64_t> shape;
  for (const std::string& part : split(text, ',')) {
    const std::string_view digits = trimmed(part);
    if (digits.empty()) continue;
    int64_t extent = -1;
    std::from_chars(digits.data(), digits.data() + digits.size(), extent);
    if (extent < 0) throw InputError("the shape in its header is broken");
    shape.push_back(extent);
  }
  return shape;
}

}  // namespace

NpyHeader NpyHeader::take(std::string_view& bytes) {
  if (!bytes.starts_with(kMagic) || bytes.size() < 12) throw InputError("not a NumPy file; write it with numpy.save");
  const bool first_version = bytes[kMagic.size()] == 1;
  const size_t start = first_version ? 10 : 12;
  const size_t size = first_version ? load<uint16_t>(&bytes[8]) : load<uint32_t>(&bytes[8]);
  if (size > kLongestHeader) throw InputError("its header is longer than {}", format_bytes(kLongestHeader));
  if (start + size > bytes.size()) throw InputError("the file ends inside its header");
  const std::string_view text = bytes.substr(start, size);
  bytes.remove_prefix(start + size);
  const bool has_fields = field(text, "'descr'", ':', "'").starts_with('[');
  return {has_fields ? "structured" : field(text, "'descr'", '\'', "'"), read_shape(field(text, "'shape'", '(', ")")),
          field(text, "'fortran_order'", ':', ",}") != "False"};
}

const NumberType* NpyHeader::type() const {
  const bool is_plain = type_name.size() == 3 && type_name.find_first_of("<>|") == 0;
  return is_plain ? NumberType::of(type_name[1], type_name[2] - '0') : nullptr;
}

std::unique_ptr<TokenSource> open_npy(const fs::path& path, const ReadContext& context) {
  IdArray array(path);
  const NpyHeader header = at_place(path.string(), [&] { return NpyHeader::take(array.bytes); });
  array.type = header.type();
  array.is_big_endian = header.is_big_endian();
  if (array.type == nullptr || array.type->to_integers == nullptr) {
    array.refuse(fmt::format("token ids must be integers, not '{}'; convert them with astype(\"int32\")",
                             header.type_name.substr(0, 16)));
  }
  const std::vector<int64_t>& shape = header.shape;
  if (shape.empty() || shape.size() > 2) {
    array.refuse(fmt::format("it has {} dimensions; a stream of tokens has one, and rows have two", shape.size()));
  }
  if (shape.size() == 2) array.row_length = shape[1];
  if (array.row_length && header.is_fortran_order) {
    array.refuse("its rows are stored column by column; save numpy.ascontiguousarray of it");
  }
  int64_t count = 0;
  if (__builtin_mul_overflow(shape[0], array.row_length.value_or(1), &count)) {
    array.refuse("its shape is impossibly large");
  }
  array.require_count(count, "its header");
  return open_ids(std::move(array), context);
}

}  // namespace trainer
