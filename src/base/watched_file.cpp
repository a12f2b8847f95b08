#include "base/watched_file.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/error.h"

namespace trainer {
namespace {

// Unsigned, since a date some centuries off may wrap.
int64_t nanoseconds(const timespec& time) {
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

}  // namespace

WatchedFile::WatchedFile(fs::path path) : path_(std::move(path)) {
  struct stat status {};
  if (::stat(path_.c_str(), &status) != 0) return;
  size_ = status.st_size;
  modified_ = nanoseconds(status.st_mtim);
  changed_ = nanoseconds(status.st_ctim);
}

// Not by the time of change, which a chmod or a backup's hard link moves too.
void WatchedFile::require_unchanged() const {
  const WatchedFile now(path_);
  if (now.size_ == size_ && now.modified_ == modified_) return;
  throw InputError("{} has {} since the run began", path_.string(), now.size_ < 0 ? "gone" : "changed");
}

std::string digest_of_file(const fs::path& path, const std::function<void(int64_t)>& on_block) {
  constexpr int64_t kBlock = 1 << 20;
  Hasher hasher;
  std::string block;
  for (int64_t at = 0, size = File::open(path).size(); at < size; at += kBlock) {
    block.resize(std::min(kBlock, size - at));
    read_part(path, at, block);
    hasher.add(block);
    if (on_block) on_block(std::ssize(block));
  }
  return hasher.digest();
}

}  // namespace trainer
