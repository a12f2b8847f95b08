#pragma once

#include "data/source.h"
#include "storage/numbers.h"

namespace trainer {

// An IDX or .npy file, as rows: all dimensions after the first are flattened. It is mapped unless it is compressed.
class ArrayFile {
 public:
  // By its first bytes, since IDX files have no extension of their own.
  static bool is_at(const fs::path& path);

  explicit ArrayFile(const fs::path& path);

  const std::string& name() const { return name_; }
  int64_t rows() const { return rows_; }
  int64_t width() const { return first_row_.count; }
  StoredNumbers row(int64_t index) const;
  // These are as Source has them.
  void identify(Hasher& hasher) const;
  void add_unhashed(std::vector<Unhashed>& parts) const;
  void add_file(WatchedFiles& files) const;

 private:
  // Each takes the header off the elements, and returns the shape.
  std::vector<int64_t> read_idx_header();
  std::vector<int64_t> read_npy_header();
  void lay_out(const std::vector<int64_t>& shape);

  std::string name_;
  WatchedFile file_;
  bool is_compressed_;
  std::shared_ptr<const void> memory_;  // keeps the views valid
  std::string_view elements_;
  bool is_by_column_ = false;
  int64_t rows_ = 0;
  StoredNumbers first_row_;
};

}  // namespace trainer
