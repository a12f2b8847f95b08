// Reads a plain, gzip or zstd file as a stream. Its first bytes tell which it is.
#pragma once

#include <vector>

#include "base/files.h"
#include "storage/decoder.h"

namespace trainer {

class Decompressor {
 public:
  explicit Decompressor(const fs::path& path);

  // Fills the start of `bytes` and returns how much: 0 at the end. A truncated or damaged file is an InputError.
  size_t read(std::span<char> bytes);
  bool is_compressed() const { return compression_ != Compression::kNone; }
  // How far into the file, as it is stored, reading has come.
  int64_t file_bytes_read() const { return bytes_loaded_ - std::ssize(pending_); }

 private:
  bool load_block();

  File file_;
  std::vector<char> block_;
  std::string_view pending_;  // the part of the block that is yet to be decoded
  int64_t bytes_loaded_ = 0;
  Compression compression_;
  std::unique_ptr<Decoder> decoder_;
};

// All of a file, expanded if it is compressed.
std::string read_expanded(const fs::path& path);

}  // namespace trainer
