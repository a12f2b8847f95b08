// Tells files apart, and opens each with its format's reader.
#pragma once

#include "data/source.h"
#include "data/text.h"

namespace trainer {

// The files of one entry of `data.train` or `data.eval`: all text, or all token ids.
class SourceFiles {
 public:
  SourceFiles(const std::string& pattern, std::vector<std::string>& notes);

  const std::string& pattern() const { return pattern_; }
  bool is_text() const { return !text_.empty(); }
  std::vector<std::shared_ptr<const Source>> open(const Reading& reading) const;

 private:
  using Open = std::unique_ptr<Source> (*)(const fs::path&, const Reading&);

  // False if the file is not data.
  bool add(const fs::path& path);
  void add_jsonl(const fs::path& path);

  std::string pattern_;
  std::vector<TextFile> text_;
  std::vector<std::pair<fs::path, Open>> tokenized_;
};

}  // namespace trainer
