#pragma once

#include "data/source.h"

namespace trainer {

// Parts of sources, one after another. Copies are cheap and share the sources.
class Dataset {
 public:
  void add(const std::shared_ptr<const Source>& source) { add(source, 0, source->size()); }
  void add(const Dataset& other, int64_t first, int64_t count);

  int64_t size() const { return starts_.back(); }
  void append(int64_t index, Batch& batch) const;
  bool has_targets() const;
  // Equal for the same samples in the same files, wherever those lie.
  std::string fingerprint() const;

 private:
  struct Part {
    std::shared_ptr<const Source> source;
    int64_t first;
  };

  void add(const std::shared_ptr<const Source>& source, int64_t first, int64_t count);

  std::vector<Part> parts_;
  std::vector<int64_t> starts_{0};
};

}  // namespace trainer
