#include "storage/lock_file.h"

#include <fcntl.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace trainer {
namespace {

struct flock byte_at(int64_t number, short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = number, .l_len = 1, .l_pid = 0};
}

}  // namespace

LockFile::LockFile(const fs::path& path)
    : path_(path), descriptor_(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)) {
  if (!descriptor_) fail();
}

bool LockFile::try_lock(int64_t number) { return try_take(number, F_WRLCK); }
bool LockFile::try_share(int64_t number) { return try_take(number, F_RDLCK); }

bool LockFile::try_take(int64_t number, short type) {
  // Unlike F_SETLK's, these locks belong to the open file and not to the process, so they tell threads apart too.
  struct flock range = byte_at(number, type);
  if (::fcntl(descriptor_.number(), F_OFD_SETLK, &range) == 0) return true;
  if (errno != EAGAIN && errno != EACCES && errno != EINTR) fail();
  return false;
}

bool LockFile::is_held_by_others(int64_t number) const {
  struct flock range = byte_at(number, F_WRLCK);
  if (::fcntl(descriptor_.number(), F_OFD_GETLK, &range) != 0) fail();
  return range.l_type != F_UNLCK;
}

void LockFile::fail() const {
  throw Error("cannot lock {}: {}", path_.string(), std::generic_category().message(errno));
}

}  // namespace trainer
