// One uncompressed MDS shard, mapped into memory.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"
#include "storage/lock_file.h"
#include "storage/mds/index.h"

namespace trainer {

class MdsShard {
 public:
  // `name` is for messages. `lease` keeps a cached file from being evicted.
  MdsShard(const MdsShardEntry& entry, const fs::path& path, std::string name, std::optional<LockFile> lease);

  const MdsColumns& columns() const { return *columns_; }
  // Samples count from the start of the shard. The layout of the whole sample is checked.
  std::string_view value(int64_t sample, size_t column) const;
  const std::string& name() const { return name_; }

 private:
  std::optional<LockFile> lease_;
  MappedFile file_;
  std::string name_;
  std::shared_ptr<const MdsColumns> columns_;
  size_t header_bytes_;
  size_t lengths_bytes_;  // each sample opens with the lengths of its columns that have no fixed size
};

}  // namespace trainer
