// Linux allows a process some 65,000 mappings, and data may have more files than that. So only the first stay mapped,
// and any other is mapped anew for each read.
#pragma once

#include <memory>

#include "base/watched_file.h"

namespace trainer {

// Whoever holds the result may keep a file mapped. It is null when too many files are mapped already.
std::shared_ptr<const void> mapping_permit();

// Bytes of a file that are read throughout a run, from any thread.
class FilePart {
 public:
  struct View {
    std::shared_ptr<const MappedFile> mapping;  // keeps the bytes valid
    std::string_view bytes;
  };

  FilePart(WatchedFile file, View view);

  const WatchedFile& file() const { return file_; }
  size_t size() const { return size_; }
  // Throws InputError if the file has to be mapped anew, and is no longer the same.
  View view() const;

 private:
  WatchedFile file_;
  size_t offset_;
  size_t size_;
  std::shared_ptr<const void> permit_ = mapping_permit();
  std::shared_ptr<const MappedFile> kept_;
};

}  // namespace trainer
