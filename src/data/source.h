#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/watched_file.h"
#include "data/batch.h"

namespace trainer {

// What a source's `identify` leaves out, so that it need not read all of its data.
struct UnhashedData {
  std::string form;  // only data of the same form can be compared: the files' names, or a server's address
  std::vector<WatchedFile> files;  // to be hashed whole
  std::string version;             // what stands for the rest, such as the date that a server gives
};

using WatchedFiles = std::set<const WatchedFile*>;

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
  // The tokens of every row, if all have as many.
  virtual std::optional<int64_t> common_length() const { return std::nullopt; }
  // Whether `tokens_in` may be asked of every row before training.
  virtual bool knows_lengths() const { return false; }
  virtual bool is_truncated(int64_t /*index*/) const { return false; }

  // Adds what tells this data from other data, wherever it lies. It is quick, and `add_unhashed` has the rest.
  virtual void identify(Hasher& hasher) const = 0;
  virtual void add_unhashed(std::vector<UnhashedData>& /*parts*/) const {}
  // Adds the user's files from which a row is read while the run goes on.
  virtual void add_files_of(int64_t /*index*/, WatchedFiles& /*files*/) const {}

  // For data that comes in shards, of which only a few should be in use at a time: the first row of each.
  virtual std::vector<int64_t> shard_starts() const { return {}; }
  // Says that the shards of these rows will be read next, in this order, and no others.
  virtual void prefetch(const std::vector<int64_t>& /*indices*/) const {}
  // From now on, a read that would wait for a shard throws instead.
  virtual void cancel() const {}
};

// Rows of tokens, which it truncates to `seq_len`.
class TokenSource : public Source {
 public:
  explicit TokenSource(int64_t seq_len) : seq_len_(seq_len) {}

  // As the file has it.
  virtual Row whole_row(int64_t index) const = 0;
  virtual int64_t whole_length(int64_t index) const { return whole_row(index).tokens(); }
  // Whether its rows are windows of one long text.
  virtual bool is_stream() const { return false; }
  // Rows that stand for all and are cheap to read: about `count`, or every one if there are no more.
  virtual std::vector<int64_t> typical_rows(int64_t count) const;

  Row read(int64_t index) const final;
  void append(int64_t index, Batch& batch) const final;
  bool has_target(int64_t index) const final { return read(index).targets() > 0; }
  int64_t tokens_in(int64_t index) const final { return std::min(whole_length(index), seq_len_); }
  bool knows_lengths() const override { return true; }
  bool is_truncated(int64_t index) const final { return whole_length(index) > seq_len_; }

 private:
  int64_t seq_len_;
};

// One number from each of `count` equal parts of [first, end), or all of them if there are no more.
std::vector<int64_t> spread_over(int64_t first, int64_t end, int64_t count);

// What a format needs in order to make rows, and where it tells the user what it did to them.
struct ReadContext {
  int64_t seq_len = 0;
  int64_t vocab = 0;
  std::vector<std::string>& notes;
  int64_t ids_to_check = 0;  // of a file, before training; the rest are checked as they are read
};

}  // namespace trainer
