// The reference's log-probabilities of the answers of pairs, by the pairs' content. They are computed before the first
// step, and a file keeps them, so that DPO needs no second model and a resumed run need not compute them again.
#pragma once

#include <array>
#include <span>
#include <unordered_map>

#include "base/files.h"
#include "comm/job.h"

namespace trainer {

class ReferenceSums {
 public:
  static constexpr const char* kFileName = "reference-sums.bin";

  using Sums = std::array<float, 2>;  // of the chosen answer, and of the rejected one
  struct Entry {
    uint64_t key;
    Sums sums;
  };

  // Takes what the file has, and from now on adds to it. A file is begun afresh unless it was written under this
  // `stamp`; without one, any will do. Collective.
  void keep_in(const fs::path& path, std::optional<uint64_t> stamp, Job& job);

  bool has(uint64_t key) const { return by_key_.contains(key); }
  // Throws Error if it lacks them.
  const Sums& at(uint64_t key) const;
  // All ranks must add the same. Of two with one key, the first stays.
  void add(std::span<const Entry> entries);
  // Returns once all is on the disk.
  void close();

 private:
  // Returns how many bytes of the file are sound.
  int64_t read(std::string_view bytes, std::optional<uint64_t> stamp);

  std::unordered_map<uint64_t, Sums> by_key_;
  std::optional<File> file_;  // on the first rank
};

}  // namespace trainer
