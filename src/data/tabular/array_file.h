#pragma once

#include "data/source.h"
#include "storage/file_part.h"
#include "storage/numbers.h"

namespace trainer {

// An IDX or .npy file, as rows: all dimensions after the first are flattened. It is mapped unless it is compressed.
class ArrayFile {
 public:
  // Whether the file is one of these. That goes by its first bytes, since IDX files have no extension of their own.
  static bool is_at(const fs::path& path);

  explicit ArrayFile(const fs::path& path);

  const std::string& name() const { return name_; }
  int64_t rows() const { return rows_; }
  int64_t width() const { return first_row_.count; }
  bool has_bytes() const { return first_row_.type->is_byte(); }
  std::vector<double> row(int64_t index) const;
  // These do what `identify`, `add_unhashed` and `add_files_of` do for a Source.
  void identify(Hasher& hasher) const;
  void add_unhashed(std::vector<UnhashedData>& parts) const;
  void add_file(WatchedFiles& files) const;

 private:
  // Each takes the header off the elements, and returns the shape.
  std::vector<int64_t> read_idx_header();
  std::vector<int64_t> read_npy_header();
  void lay_out(const std::vector<int64_t>& shape);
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

}  // namespace trainer
