// Expands compressed bytes as they come, from a file or from the network.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/files.h"

namespace trainer {

enum class Compression : uint8_t { kNone, kGzip, kZstd };

// The bytes are not what they should be. A download is worth another try after that.
class Damaged : public InputError {
 public:
  using InputError::InputError;
};

// Failures are thrown as Damaged, and begin with `origin`.
class Decoder {
 public:
  static std::unique_ptr<Decoder> make(Compression compression, const std::string& origin);

  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  // Takes bytes off `input`, and returns how many it has put in `output`, which must not be empty. Returns 0 only when
  // it needs more input.
  size_t decode(std::string_view& input, std::span<char> output);
  // Refuses input that has ended inside a member or frame.
  void finish() const;

 protected:
  struct Progress {
    size_t consumed;
    size_t produced;
    bool at_boundary;
  };

  explicit Decoder(std::string origin) : origin_(std::move(origin)) {}
  [[noreturn]] void refuse(std::string_view why) const;

 private:
  virtual Progress step(std::string_view input, std::span<char> output) = 0;

  std::string origin_;
  bool at_boundary_ = true;
};

// Reads a plain, gzip or zstd file as a stream. Its first bytes tell which it is.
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
