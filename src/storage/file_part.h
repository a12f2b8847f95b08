// Linux allows a process some 65,000 mappings, and data may have more files than that. So only the first stay mapped,
// and any other is mapped anew for each read.
#pragma once

#include <memory>

#include "base/error.h"
#include "base/watched_file.h"

namespace trainer {

// One of `Most` permits that the whole process shares, for as long as the result lives. Null if all are taken.
template <int64_t Most>
std::shared_ptr<const void> permit_among() {
  static const std::shared_ptr<const void> permit = std::make_shared<char>();
  return permit.use_count() <= Most ? permit : nullptr;
}

// Whoever holds the result may keep a file mapped. Libraries, threads and the allocator need mappings too.
inline std::shared_ptr<const void> mapping_permit() { return permit_among<1 << 14>(); }

// Bytes of a file that are read throughout a run, from any thread.
class FilePart {
 public:
  struct View {
    std::shared_ptr<const MappedFile> mapping;  // keeps the bytes valid
    std::string_view bytes;
  };

  FilePart(WatchedFile file, View view)
      : file_(std::move(file)),
        offset_(view.bytes.data() - view.mapping->bytes().data()),
        size_(view.bytes.size()),
        kept_(permit_ ? std::move(view.mapping) : nullptr) {}

  size_t size() const { return size_; }
  // Throws InputError if the file has to be mapped anew, and is no longer the same.
  View view() const {
    const auto mapping = kept_ ? kept_ : std::make_shared<const MappedFile>(file_.path());
    if (!kept_) file_.require_unchanged();
    if (mapping->bytes().size() < offset_ + size_) {
      throw InputError("{} has become shorter since the run began", file_.path().string());
    }
    return {mapping, mapping->bytes().substr(offset_, size_)};
  }

 private:
  WatchedFile file_;
  size_t offset_;
  size_t size_;
  std::shared_ptr<const void> permit_ = mapping_permit();
  std::shared_ptr<const MappedFile> kept_;
};

}  // namespace trainer
