#pragma once

#include <functional>

#include "base/files.h"
#include "base/hash.h"

namespace trainer {

// A file as it was when this was made.
class WatchedFile {
 public:
  // One that is missing is left for its reader to report.
  explicit WatchedFile(fs::path path);

  const fs::path& path() const { return path_; }
  int64_t size() const { return size_; }
  // Adds what changes whenever the content does, without reading it.
  void stamp(Hasher& hasher) const { hasher.add(size_).add(modified_).add(changed_); }
  // Throws InputError if it has been written, replaced or removed since.
  void require_unchanged() const;

 private:
  fs::path path_;
  int64_t size_ = -1;
  int64_t modified_ = 0;  // in nanoseconds, as is the next
  int64_t changed_ = 0;   // copying can keep the time of modification, but not this
};

// The Hasher's digest of all of a file. `on_block` is told the size of each part that was read, and may throw.
std::string digest_of_file(const fs::path& path, const std::function<void(int64_t)>& on_block = {});

}  // namespace trainer
