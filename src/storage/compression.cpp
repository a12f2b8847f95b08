#include "storage/compression.h"

namespace trainer {
namespace {

constexpr size_t kBlockBytes = 1 << 17;

Compression compression_of(std::string_view start) {
  if (start.starts_with("\x1f\x8b")) return Compression::kGzip;
  // pzstd opens with a skippable frame, of which there are sixteen kinds.
  const bool skippable = start.size() >= 4 && (start[0] & 0xf0) == 0x50 && start.substr(1, 3) == "\x2a\x4d\x18";
  return skippable || start.starts_with("\x28\xb5\x2f\xfd") ? Compression::kZstd : Compression::kNone;
}

}  // namespace

Decompressor::Decompressor(const fs::path& path) : file_(File::open(path)), block_(kBlockBytes) {
  load_block();
  refuse_lfs_pointer(pending_, path);
  compression_ = compression_of(pending_);
  decoder_ = Decoder::make(compression_, path.string());
}

size_t Decompressor::read(std::span<char> bytes) {
  if (bytes.empty()) return 0;
  do {
    if (const size_t count = decoder_->decode(pending_, bytes)) return count;
  } while (load_block());
  decoder_->finish();
  return 0;
}

bool Decompressor::load_block() {
  pending_ = {block_.data(), file_.read(block_)};
  bytes_loaded_ += std::ssize(pending_);
  return !pending_.empty();
}

std::string read_expanded(const fs::path& path) {
  Decompressor file(path);
  std::string bytes;
  std::vector<char> block(kBlockBytes);
  while (const size_t count = file.read(block)) bytes.append(block.data(), count);
  return bytes;
}

}  // namespace trainer
