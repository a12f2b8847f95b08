// Tells files apart, and opens each with its format's reader.
#pragma once

#include "data/dataset.h"
#include "data/token_cache.h"
#include "storage/cache.h"

namespace trainer {

// The files of one entry of `data.train` or `data.eval`: documents of text, or else token ids and conversations.
class SourceFiles {
 public:
  SourceFiles(const std::vector<std::string>& patterns, const CacheOptions& downloads, std::vector<std::string>& notes);

  // For messages: a URL is without its secrets.
  const std::string& name() const { return name_; }
  // The most demanding that any of the files has.
  Content content() const { return content_; }
  // Whether its rows come through the cache of shards, so that reading them out of turn is costly.
  bool is_streamed() const { return is_streamed_; }
  // The folder of its first MDS data set that has a tokenizer in it, as `trainer prepare` leaves one.
  const std::optional<fs::path>& prepared_with() const { return prepared_with_; }

  Dataset open(const TokenCache& cache, Reading reading) const;

 private:
  using Open = std::function<std::unique_ptr<Source>(const TokenCache&, const Reading&)>;

  void add_files(const std::string& pattern, const CacheOptions& downloads, std::vector<std::string>& notes);
  void add_mds(const std::string& location, const CacheOptions& downloads);
  // False if the file is binary, and no data.
  bool add_file(const fs::path& path, bool is_alone);
  void add(const Input& input);

  std::string name_;
  Content content_ = Content::kIds;
  bool is_streamed_ = false;
  std::optional<fs::path> prepared_with_;
  std::vector<Input> text_;
  std::vector<std::pair<std::string, Open>> rows_;
};

}  // namespace trainer
