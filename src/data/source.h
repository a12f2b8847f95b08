#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/hash.h"
#include "data/batch.h"

namespace trainer {

// Numbered samples. Reading keeps no state, so any sample can be had at once and from any thread.
class Source {
 public:
  virtual ~Source() = default;

  virtual int64_t size() const = 0;
  virtual void append(int64_t index, Batch& batch) const = 0;
  // Adds what tells this data from other data, wherever it lies.
  virtual void identify(Hasher& hasher) const = 0;
};

// What a format needs in order to cut samples, and where it tells the user what it did to them.
struct Reading {
  int64_t seq_len = 0;
  int64_t vocab = 0;
  std::vector<std::string>& notes;
};

}  // namespace trainer
