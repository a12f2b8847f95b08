// Numbered locks between threads and processes. Each is one byte of an empty file, so none leaves anything behind.
#pragma once

#include <cstdint>

#include "base/files.h"

namespace trainer {

// An owner of locks. They last until it is destroyed or its process ends, however that happens.
class LockFile {
 public:
  explicit LockFile(const fs::path& path);

  // Both return false if another owner is in the way.
  bool try_lock(int64_t number);
  bool try_share(int64_t number);
  bool is_held_by_others(int64_t number) const;

 private:
  bool try_take(int64_t number, short type);
  [[noreturn]] void fail() const;

  fs::path path_;
  Descriptor descriptor_;
};

}  // namespace trainer
