// Reading and writing files with every call checked. Failing to read is bad input; failing to write is a failure.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace trainer {

namespace fs = std::filesystem;

// Throws the InputError for a file that a call has just failed to read, with the reason that errno gives.
[[noreturn]] void fail_to_read(const fs::path& path);

std::string read_file(const fs::path& path);
// Fills `bytes` from `offset` on; the file must reach that far.
void read_part(const fs::path& path, int64_t offset, std::span<char> bytes);

// Takes a UTF-8 byte-order mark off the start of a file's text, and refuses UTF-16 and UTF-32 by name.
std::string_view without_byte_order_mark(std::string_view text, const std::string& origin);

// Refuses a file that starts as the stub that Git LFS leaves in place of one that it has not downloaded.
void refuse_lfs_pointer(std::string_view start, const fs::path& path);

// Makes the folder, or closes an existing one to other users where the file system allows that. False if it is not
// there afterwards.
bool make_private_folder(const fs::path& folder);

// Owns a file descriptor, or none if the number is negative.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  int number() const { return number_; }

 private:
  int number_;
};

class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);

  std::string_view bytes() const { return {memory_.get(), memory_.get_deleter().size}; }

 private:
  struct Unmap {
    size_t size;
    void operator()(char* address) const;
  };
  std::unique_ptr<char, Unmap> memory_{nullptr, Unmap{0}};
};

// An open file or folder.
class File {
 public:
  static File open(const fs::path& path);
  static File create(const fs::path& path);
  // Only its owner may read it.
  static File create_private(const fs::path& path);
  static File append_to(const fs::path& path);

  int descriptor() const { return descriptor_.number(); }
  int64_t size() const;
  // Reads on, and returns how many bytes it has filled. That is all of them unless the file ends, also for a pipe.
  size_t read(std::span<char> bytes);
  void write(std::string_view bytes);
  void truncate(int64_t size);
  // Returns once the contents, or a folder's entries, are on the disk.
  void sync();
  // False if another process holds the lock. It lasts until the file is closed or the process ends.
  bool try_lock();

 private:
  File(fs::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  static File for_writing(const fs::path& path, int flags, unsigned mode = 0666);
  [[noreturn]] void fail_to_write() const;

  fs::path path_;
  Descriptor descriptor_;
};

// Writes a whole file and waits for the disk.
void write_file(const fs::path& path, std::string_view bytes);

}  // namespace trainer
