#include "data/tabular/array_file.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "data/formats/npy.h"
#include "storage/compression.h"

namespace trainer {
namespace {

// An IDX file opens with two zeros, the code of its type, and its number of dimensions. Null for any other file.
const NumberType* idx_type(std::string_view bytes) {
  constexpr uint8_t kFirstCode = 8;
  constexpr std::string_view kTypesByCode[] = {"uint8", "int8", "", "int16", "int32", "float32", "float64"};
  if (bytes.size() < 4 || bytes[0] != 0 || bytes[1] != 0) return nullptr;
  const size_t code = static_cast<uint8_t>(bytes[2] - kFirstCode);
  return code < std::size(kTypesByCode) ? NumberType::named(kTypesByCode[code]) : nullptr;
}

}  // namespace

bool ArrayFile::is_at(const fs::path& path) {
  std::array<char, 8> block{};
  const std::string_view start(block.data(), Decompressor(path).read(block));
  return start.starts_with(NpyHeader::kMagic) || idx_type(start) != nullptr;
}

ArrayFile::ArrayFile(const fs::path& path) : name_(path.string()), file_(path) {
  if (Decompressor(path).is_compressed()) expanded_ = std::make_shared<const std::string>(read_expanded(path));
  const auto mapping = expanded_ ? nullptr : std::make_shared<const MappedFile>(path);
  elements_ = mapping ? mapping->bytes() : *expanded_;
  at_place(name_, [&] { lay_out(elements_.starts_with(NpyHeader::kMagic) ? read_npy_header() : read_idx_header()); });
  if (mapping) mapped_.emplace(file_, FilePart::View{mapping, elements_});
}

std::vector<int64_t> ArrayFile::read_idx_header() {
  first_row_ = {.type = idx_type(elements_), .is_big_endian = true};
  if (first_row_.type == nullptr) throw InputError("it is neither an IDX file nor a .npy file");
  const int64_t dimensions = static_cast<uint8_t>(elements_[3]);
  if (std::ssize(elements_) < 4 + 4 * dimensions) throw InputError("the file ends inside its header");
  const StoredNumbers shape{NumberType::named("uint32"), elements_.data() + 4, dimensions, 1, /*is_big_endian=*/true};
  elements_.remove_prefix(4 + 4 * dimensions);
  return shape.integers();
}

std::vector<int64_t> ArrayFile::read_npy_header() {
  const NpyHeader header = NpyHeader::take(elements_);
  first_row_ = {.type = header.type(), .is_big_endian = header.is_big_endian()};
  if (first_row_.type == nullptr) {
    throw InputError("its elements must be integers, reals of up to 64 bits or booleans, not '{}'",
                     header.type_name.substr(0, 16));
  }
  if (header.is_fortran_order && header.shape.size() > 2) {
    throw InputError("it has more than two dimensions in Fortran order; save numpy.ascontiguousarray of it");
  }
  is_by_column_ = header.is_fortran_order;
  return header.shape;
}

void ArrayFile::lay_out(const std::vector<int64_t>& shape) {
  if (shape.empty()) throw InputError("it is one number, and no array");
  if (std::ranges::count(shape, 0) > 0) throw InputError("its array is empty");
  int64_t bytes = first_row_.type->size;
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) throw InputError("its shape is impossibly large");
  }
  if (bytes != std::ssize(elements_)) {
    throw InputError("{}: its header promises {}, and there are {}",
                     bytes > std::ssize(elements_) ? "truncated" : "too long", counted(bytes, "byte"),
                     with_commas(std::ssize(elements_)));
  }
  rows_ = shape.front();
  first_row_.count = bytes / first_row_.type->size / rows_;
  first_row_.stride = is_by_column_ ? rows_ : 1;
}

std::vector<double> ArrayFile::row(int64_t index) const {
  const FilePart::View view = elements();
  StoredNumbers row = first_row_;
  row.first = view.bytes.data() + index * (is_by_column_ ? 1 : row.count) * row.type->size;
  return row.reals();
}

void ArrayFile::identify(Hasher& hasher) const {
  hasher.add(first_row_.type->name).add(first_row_.stride).add_sample_of(elements().bytes);
}

void ArrayFile::add_unhashed(std::vector<UnhashedData>& parts) const {
  if (elements_.size() <= Hasher::kWholeUpTo) return;
  // What is in memory is quick to hash, and does not follow how it was compressed.
  parts.push_back(expanded_ ? UnhashedData{.form = "expanded", .version = Hasher().add(elements_).digest()}
                            : UnhashedData{.files = {file_}});
}

void ArrayFile::add_file(WatchedFiles& files) const {
  if (mapped_) files.insert(&file_);
}

}  // namespace trainer
