#include "storage/file_part.h"

#include "base/error.h"

namespace trainer {

std::shared_ptr<const void> mapping_permit() {
  constexpr int64_t kMostKept = 1 << 14;  // libraries, threads and the allocator need mappings too
  static const std::shared_ptr<const void> permit = std::make_shared<char>();
  return permit.use_count() <= kMostKept ? permit : nullptr;
}

FilePart::FilePart(WatchedFile file, View view)
    : file_(std::move(file)),
      offset_(view.bytes.data() - view.mapping->bytes().data()),
      size_(view.bytes.size()),
      kept_(permit_ ? std::move(view.mapping) : nullptr) {}

FilePart::View FilePart::view() const {
  const auto mapping = kept_ ? kept_ : std::make_shared<const MappedFile>(file_.path());
  if (!kept_) file_.require_unchanged();
  if (mapping->bytes().size() < offset_ + size_) {
    throw InputError("{} has become shorter since the run began", file_.path().string());
  }
  return {mapping, mapping->bytes().substr(offset_, size_)};
}

}  // namespace trainer
