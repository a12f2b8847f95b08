#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/hash.h"
#include "data/batch.h"

namespace trainer {

// What cutting to `seq_len` does to rows of unequal lengths.
struct Losses {
  int64_t rows = 0;
  int64_t shortened = 0;
  int64_t without_target = 0;
};

// Numbered rows: of tokens, or examples, or prompts. Reading keeps no state, so any row can be had at once and from any
// thread.
class Source {
 public:
  virtual ~Source() = default;

  virtual int64_t size() const = 0;
  // Adds a row to the batch, as a sample of its own.
  virtual void append(int64_t index, Batch& batch) const = 0;
  virtual bool has_target(int64_t /*index*/) const { return true; }
  // A row's tokens. An example or a prompt has none.
  virtual Row read(int64_t /*index*/) const { return {}; }
  // A source that knows this without reading the row should say so.
  virtual int64_t tokens_in(int64_t index) const { return read(index).tokens(); }
  // Adds what tells this data from other data, wherever it lies.
  virtual void identify(Hasher& hasher) const = 0;
  // Adds to them, if that needs no reading of the rows.
  virtual void count_losses(Losses& /*losses*/) const {}

  // For data that comes in shards, of which only a few should be in use at a time: the first row of each.
  virtual std::vector<int64_t> shard_starts() const { return {}; }
  // Says that the shards of these rows will be read next, in this order, and no others.
  virtual void expect(const std::vector<int64_t>& /*indices*/) const {}
  // From now on, a read that would wait for a shard throws instead.
  virtual void abandon() const {}
};

// Rows of at most `seq_len` tokens.
class TokenSource : public Source {
 public:
  Row read(int64_t index) const override = 0;

  void append(int64_t index, Batch& batch) const final {
    batch.add({});
    batch.extend(read(index));
  }

  bool has_target(int64_t index) const final {
    const Row row = read(index);
    return std::any_of(row.labels.end() - row.tokens(), row.labels.end(), [](int32_t id) { return id != kNoTarget; });
  }
};

// What a format needs in order to cut rows, and where it tells the user what it did to them.
struct Reading {
  int64_t seq_len = 0;
  int64_t vocab = 0;
  std::vector<std::string>& notes;
  int64_t ids_to_check = 0;  // of a file, before training; the rest are checked as they are read
};

}  // namespace trainer
