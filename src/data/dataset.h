#pragma once

#include <type_traits>

#include "data/source.h"

namespace trainer {

// Parts of sources, one after another. Copies are cheap and share the sources.
class Dataset {
 public:
  Dataset() = default;
  explicit Dataset(const std::shared_ptr<const Source>& source) { add(source); }

  void add(const std::shared_ptr<const Source>& source) { add(source, 0, source->size()); }
  void add(const Dataset& other, int64_t first, int64_t count);

  // These do what the members of Source with the same names do.
  int64_t size() const { return starts_.back(); }
  void append(int64_t index, Batch& batch) const { return ask(&Source::append, index, batch); }
  Row read(int64_t index) const { return ask(&Source::read, index); }
  int64_t tokens_in(int64_t index) const { return ask(&Source::tokens_in, index); }
  std::optional<int64_t> common_length() const;
  bool knows_lengths() const;
  bool is_truncated(int64_t index) const { return ask(&Source::is_truncated, index); }
  void identify(Hasher& hasher) const;
  void add_unhashed(std::vector<UnhashedData>& parts) const;
  void add_files_of(int64_t index, WatchedFiles& files) const { return ask(&Source::add_files_of, index, files); }
  std::vector<int64_t> shard_starts() const;
  void prefetch(const std::vector<int64_t>& indices) const;
  void cancel() const;
  bool has_target(int64_t index) const { return ask(&Source::has_target, index); }

  bool has_targets() const;
  Dataset slice(int64_t first, int64_t count) const;

 private:
  struct Part {
    std::shared_ptr<const Source> source;
    int64_t shift;  // from an index here to one in the source
  };

  void add(const std::shared_ptr<const Source>& source, int64_t first, int64_t count);
  const Part& part_with(int64_t index) const;
  // Calls a member of the source that has the row, with the row's number there.
  template <class Member, class... Args>
  std::invoke_result_t<Member, const Source&, int64_t, Args&...> ask(Member member, int64_t index,
                                                                     Args&... args) const {
    const auto& [source, shift] = part_with(index);
    return (*source.*member)(index + shift, args...);
  }

  std::vector<Part> parts_;
  std::vector<int64_t> starts_{0};
};

// The next two choose rows by number. The memory that this takes follows the numbers that are listed.

// Keeps the listed rows, in the order given. Rows that come in shards are sorted, so that each shard is read once.
Dataset only_rows(const Dataset& rows, std::vector<int64_t> listed);
// Keeps all other rows, in their own order.
Dataset without_rows(const Dataset& rows, std::vector<int64_t> listed);

}  // namespace trainer
