// The index.json of an MDS data set: the list of its shards.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "storage/compression.h"

namespace trainer {

inline constexpr std::string_view kMdsIndexName = "index.json";
inline constexpr int64_t kLargestMdsIndex = 256 << 20;
inline constexpr int64_t kLargestMdsShard = UINT32_MAX;  // its offsets have 32 bits

struct MdsColumns {
  std::vector<std::string> names;
  std::vector<std::string> encodings;
  std::vector<std::optional<uint32_t>> sizes;  // none if each sample gives its own

  bool operator==(const MdsColumns&) const = default;
};

struct MdsFile {
  std::string name;  // inside the data set's folder
  int64_t bytes = 0;
  std::string algorithm = {};  // the quickest that the index gives a digest for; empty if there is none
  std::string digest = {};
};

struct MdsShardEntry {
  int64_t samples = 0;
  std::shared_ptr<const MdsColumns> columns;
  Compression compression = Compression::kNone;
  MdsFile raw;
  MdsFile zip = {};  // only with compression

  bool is_compressed() const { return compression != Compression::kNone; }
  const MdsFile& stored() const { return is_compressed() ? zip : raw; }
};

std::vector<MdsShardEntry> parse_mds_index(std::string_view text, const std::string& origin);

}  // namespace trainer
