#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/text.h"

namespace trainer {
namespace {

constexpr int64_t kLargestWholeFile = 128 << 20;

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

void fail_to_read(const fs::path& path) { throw InputError("cannot read {}: {}", path.string(), last_error()); }

std::string read_file(const fs::path& path) {
  // Read to the end rather than by size, so that a pipe works too.
  File file = File::open(path);
  const auto require_small = [&](int64_t bytes) {
    if (bytes <= kLargestWholeFile) return;
    throw InputError(
        "{}: larger than {}, which is too large for a config or a file that describes a model or tokenizer",
        path.string(), format_bytes(kLargestWholeFile));
  };
  require_small(file.size());
  std::string text;
  std::array<char, 1 << 16> block;
  while (const size_t count = file.read(block)) {
    require_small(std::ssize(text) + count);
    text.append(block.data(), count);
  }
  refuse_lfs_pointer(text, path);
  return text;
}

void read_part(const fs::path& path, int64_t offset, std::span<char> bytes) {
  const File file = File::open(path);
  while (!bytes.empty()) {
    const ssize_t count = ::pread(file.descriptor(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_read(path);
    if (count == 0) throw InputError("{} has become shorter since the run began", path.string());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

std::string_view without_byte_order_mark(std::string_view text, const std::string& origin) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") || text.starts_with({"\0\0\xfe\xff", 4})) {
    throw InputError("{} is UTF-16 or UTF-32 text; save it as UTF-8", origin);
  }
  return text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text;
}

void refuse_lfs_pointer(std::string_view start, const fs::path& path) {
  if (start.starts_with("version https://git-lfs.github.com/spec/")) {
    throw InputError("{} is a Git LFS pointer, not the file itself; run git lfs pull", path.string());
  }
}

bool make_private_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) return false;
  fs::permissions(folder, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove, error);
  return true;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

MappedFile::MappedFile(const fs::path& path) {
  const File file = File::open(path);
  const auto size = static_cast<size_t>(file.size());
  if (size == 0) return;
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (address == MAP_FAILED) fail_to_read(path);
  memory_ = {static_cast<char*>(address), Unmap{size}};
  // A pointer is short, and looking at each large file would make opening thousands slow.
  if (size < 1024) refuse_lfs_pointer(bytes(), path);
}

void MappedFile::Unmap::operator()(char* address) const { ::munmap(address, size); }

File File::open(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_to_read(path);
  return {path, descriptor};
}

File File::for_writing(const fs::path& path, int flags, unsigned mode) {
  File file(path, -1);
  file.descriptor_ = Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, mode));
  if (!file.descriptor_) file.fail_to_write();
  return file;
}

File File::create(const fs::path& path) { return for_writing(path, O_TRUNC); }
File File::create_private(const fs::path& path) { return for_writing(path, O_TRUNC, S_IRUSR | S_IWUSR); }
File File::append_to(const fs::path& path) { return for_writing(path, O_APPEND); }

void File::fail_to_write() const { throw Error("cannot write {}: {}", path_.string(), last_error()); }

int64_t File::size() const {
  struct stat status {};
  if (::fstat(descriptor(), &status) != 0) fail_to_read(path_);
  return status.st_size;
}

size_t File::read(std::span<char> bytes) {
  size_t filled = 0;
  while (filled < bytes.size()) {
    const ssize_t count = ::read(descriptor(), bytes.data() + filled, bytes.size() - filled);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail_to_read(path_);
    if (count > 0) filled += count;
  }
  return filled;
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor(), bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_to_write();
    if (count > 0) bytes.remove_prefix(count);
  }
}

void File::truncate(int64_t size) {
  if (::ftruncate(descriptor(), size) != 0) fail_to_write();
}

void File::sync() {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (::fsync(descriptor()) != 0 && errno != EINVAL) fail_to_write();
  // Others, as some FUSE mounts, report a failed write only to `close`. Closing a copy asks them, where we can throw.
  const int copy = ::fcntl(descriptor(), F_DUPFD_CLOEXEC, 0);
  if (copy < 0 || ::close(copy) != 0) fail_to_write();
}

bool File::try_lock() {
  // A file system without locks, as some cluster mounts are, must not keep a run from starting.
  return ::flock(descriptor(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void write_file(const fs::path& path, std::string_view bytes) {
  File file = File::create(path);
  file.write(bytes);
  file.sync();
}

}  // namespace trainer
