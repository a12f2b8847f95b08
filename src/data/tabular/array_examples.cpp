// Examples in IDX and .npy files.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "data/formats/npy.h"
#include "data/tabular/example_source.h"
#include "storage/compression.h"
#include "storage/file_part.h"
#include "storage/numbers.h"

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

// An IDX or .npy file, as rows: all dimensions after the first are flattened. It is mapped unless it is compressed.
class ArrayFile {
 public:
  explicit ArrayFile(const fs::path& path) : name_(path.string()), file_(path) {
    if (Decompressor(path).is_compressed()) expanded_ = std::make_shared<const std::string>(read_expanded(path));
    const auto mapping = expanded_ ? nullptr : std::make_shared<const MappedFile>(path);
    elements_ = mapping ? mapping->bytes() : *expanded_;
    at_place(name_, [&] { lay_out(elements_.starts_with(NpyHeader::kMagic) ? read_npy_header() : read_idx_header()); });
    if (mapping) mapped_.emplace(file_, FilePart::View{mapping, elements_});
  }

  const std::string& name() const { return name_; }
  int64_t rows() const { return rows_; }
  int64_t width() const { return first_row_.count; }
  bool has_bytes() const { return first_row_.type->is_byte(); }

  std::vector<double> row(int64_t index) const {
    const FilePart::View view = elements();
    StoredNumbers row = first_row_;
    row.first = view.bytes.data() + index * (is_by_column_ ? 1 : row.count) * row.type->size;
    return row.reals();
  }

  // These do what `identify`, `add_unhashed` and `add_files_of` do for a Source.
  void identify(Hasher& hasher) const {
    hasher.add(first_row_.type->name).add(first_row_.stride).add_sample_of(elements().bytes);
  }

  void add_unhashed(std::vector<UnhashedData>& parts) const {
    if (elements_.size() <= Hasher::kWholeUpTo) return;
    // What is in memory is quick to hash, and does not follow how it was compressed.
    parts.push_back(expanded_ ? UnhashedData{.form = "expanded", .version = Hasher().add(elements_).digest()}
                              : UnhashedData{.files = {file_}});
  }

  void add_file(WatchedFiles& files) const {
    if (mapped_) files.insert(&file_);
  }

 private:
  // This and the next take the header off the elements, and return the shape.
  std::vector<int64_t> read_idx_header() {
    first_row_ = {.type = idx_type(elements_), .is_big_endian = true};
    if (first_row_.type == nullptr) throw InputError("it is neither an IDX file nor a .npy file");
    const int64_t dimensions = static_cast<uint8_t>(elements_[3]);
    if (std::ssize(elements_) < 4 + 4 * dimensions) throw InputError("the file ends inside its header");
    const StoredNumbers shape{NumberType::named("uint32"), elements_.data() + 4, dimensions, 1, /*is_big_endian=*/true};
    elements_.remove_prefix(4 + 4 * dimensions);
    return shape.integers();
  }

  std::vector<int64_t> read_npy_header() {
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

  void lay_out(const std::vector<int64_t>& shape) {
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

  FilePart::View elements() const { return mapped_ ? mapped_->view() : FilePart::View{nullptr, elements_}; }

  std::string name_;
  WatchedFile file_;
  std::shared_ptr<const std::string> expanded_;  // of a compressed file
  std::optional<FilePart> mapped_;               // of any other
  std::string_view elements_;                    // once a mapped file is open, only its size may be used
  bool is_by_column_ = false;
  int64_t rows_ = 0;
  StoredNumbers first_row_;
};

class ArrayExamples final : public ExampleSource {
 public:
  ArrayExamples(const fs::path& inputs, const std::optional<fs::path>& labels, const ExampleRules& rules)
      : ExampleSource(rules), inputs_(inputs), name_(inputs_.name()) {
    at_place(name_, [&] { rules.require_inputs(inputs_.width()); });
    if (!labels) {
      if (!rules.reads_labels()) return;
      throw InputError(R"({} has no labels; write the entry as {{"path": ..., "labels": ...}}, or set data.autoencode)",
                       name_);
    }
    const ArrayFile& file = labels_.emplace(*labels);
    if (file.rows() != size()) {
      throw InputError("{} has {}, and {} has {}", name_, counted(size(), "example"), file.name(),
                       counted(file.rows(), "label"));
    }
    name_ += " with " + file.name();
  }

  int64_t size() const override { return inputs_.rows(); }

  void add_unhashed(std::vector<UnhashedData>& parts) const override {
    inputs_.add_unhashed(parts);
    if (labels_) labels_->add_unhashed(parts);
  }

  void add_files_of(int64_t /*index*/, WatchedFiles& files) const override {
    inputs_.add_file(files);
    if (labels_) labels_->add_file(files);
  }

 private:
  std::vector<float> inputs(int64_t index) const override {
    std::vector<float> inputs;
    inputs.reserve(inputs_.width());
    rules().add_inputs(inputs_.row(index), has_bytes(), inputs);
    return inputs;
  }

  Label label(int64_t index) const override { return labels_ ? labels_->row(index) : Label(); }
  bool has_bytes() const override { return inputs_.has_bytes(); }
  std::string place(int64_t index) const override { return fmt::format("{}: example {}", name_, index); }

  void identify_values(Hasher& hasher) const override {
    inputs_.identify(hasher);
    if (labels_) labels_->identify(hasher);
  }

  ArrayFile inputs_;
  std::optional<ArrayFile> labels_;
  std::string name_;
};

}  // namespace

bool is_array_file(const fs::path& path) {
  std::array<char, 8> block{};
  const std::string_view start(block.data(), Decompressor(path).read(block));
  return start.starts_with(NpyHeader::kMagic) || idx_type(start) != nullptr;
}

std::unique_ptr<ExampleSource> open_array_examples(const fs::path& inputs, const std::optional<fs::path>& labels,
                                                   const ExampleRules& rules) {
  return std::make_unique<ArrayExamples>(inputs, labels, rules);
}

}  // namespace trainer
