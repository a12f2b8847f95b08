// Writes an uncompressed MDS data set whose columns are all "ndarray:int32".
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"

namespace trainer {

class MdsWriter {
 public:
  // Makes the folder, and refuses one that has an index already. Only a shard of one sample can exceed `size_limit`.
  MdsWriter(fs::path folder, std::vector<std::string> columns, int64_t size_limit = 1 << 26);

  // One sample: a value for each column, in the constructor's order.
  void write(std::span<const std::span<const int32_t>> values);
  // The index comes last and all at once, so a data set that is half written never looks whole.
  void finish();

 private:
  int64_t shard_bytes(int64_t more_samples, int64_t more_bytes) const;
  void write_shard();

  fs::path folder_;
  int64_t size_limit_;
  std::vector<size_t> stored_order_;  // the format sorts columns by name
  std::string description_;           // the JSON that every shard and every entry of the index repeats
  std::string samples_;               // of the shard that is being filled
  std::vector<int64_t> sample_ends_;
  std::vector<std::string> entries_;
};

}  // namespace trainer
