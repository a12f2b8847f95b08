// The `data` section of the config.
#pragma once

#include "base/options.h"
#include "data/tokenizer.h"

namespace trainer {

struct DataOptions {
  struct Entry {
    std::string path;
    std::string name;
    std::optional<double> weight;
  };

  std::vector<Entry> train;
  std::vector<Entry> eval;
  double held_out = 0;  // the fraction of each training source that is evaluated on instead
  int64_t seq_len = 0;
  TokenizerOptions tokenizer;
  bool pack = false;
  bool shuffle = true;
  int64_t shuffle_shards = 0;
  bool keep_tail = true;
  fs::path cache;
  int64_t cache_bytes = 0;
};

DataOptions read_data_options(Section data);

}  // namespace trainer
