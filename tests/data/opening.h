#pragma once

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "data/corpus.h"
#include "data/sampling/loader.h"
#include "tests/support/folder.h"

namespace trainer::test {

using Ids = std::vector<int32_t>;
using Pairs = std::vector<std::pair<Ids, Ids>>;  // each sample's tokens and targets

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

template <class T>
std::string npy(const std::string& type, const std::string& shape, const std::vector<T>& values, bool fortran = false) {
  const std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}\n", type, fortran ? "True" : "False", shape);
  return std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(header.size()) + '\0' + header + bytes_of(values);
}

// From the text of a config's `data` section, in which each @ stands for the folder.
inline DataOptions options_from(const std::string& json, const Folder& folder, SampleKind kind) {
  ConfigReader reader(parse_json(joined(split(json, '@'), folder.path().string() + "/"), "the config"));
  DataOptions options = read_data_options(reader.root(), kind);
  reader.finish();
  return options;
}

inline DataOptions options_for(const std::vector<fs::path>& paths, int64_t seq_len) {
  static const Folder cache;
  DataOptions options{.seq_len = seq_len, .cache = cache.path()};
  for (const fs::path& path : paths) options.train.push_back({path});
  return options;
}

inline Corpus open(const DataOptions& options) {
  std::vector<std::string> notes;
  const CorpusFiles files(options, /*for_training=*/true, notes);
  return files.open(Tokenizer({}, std::nullopt, files.content()), {options.seq_len, /*vocab=*/100000, notes},
                    std::nullopt);
}

inline Corpus open(const std::vector<fs::path>& paths, int64_t seq_len, double held_out = 0) {
  DataOptions options = options_for(paths, seq_len);
  options.held_out = held_out;
  return open(options);
}

inline Pairs all_of(const Mixture& data, const std::optional<Shuffle>& shuffle = std::nullopt, int64_t epoch = 0) {
  Loader loader(data, shuffle);
  const Batch& batch = loader.load({epoch, 0, data.size()}, std::nullopt);
  Pairs samples;
  for (int64_t i = 0; i < batch.size(); ++i) {
    samples.push_back({{batch[i].ids.begin(), batch[i].ids.end()}, {batch[i].targets.begin(), batch[i].targets.end()}});
  }
  return samples;
}

inline Pairs read(const fs::path& path, int64_t seq_len) { return all_of(open({path}, seq_len).train); }

}  // namespace trainer::test
