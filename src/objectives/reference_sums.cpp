#include "objectives/reference_sums.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/random.h"
#include "storage/numbers.h"

namespace trainer {
namespace {

// The file is a list of these. The first has the stamp for its key.
struct Line {
  explicit Line(const ReferenceSums::Entry& entry = {})
      : entry(entry), check(random_bits(entry.key + 1, std::bit_cast<uint64_t>(entry.sums))) {}
  bool is_sound() const { return check == Line(entry).check; }

  ReferenceSums::Entry entry;
  uint64_t check;
};

}  // namespace

// A launch that was killed may have left half a line.
int64_t ReferenceSums::read(std::string_view bytes, std::optional<uint64_t> stamp) {
  size_t at = 0;
  for (Line line; at + sizeof line <= bytes.size(); at += sizeof line) {
    std::memcpy(static_cast<void*>(&line), &bytes[at], sizeof line);
    if (!line.is_sound() || (at == 0 && stamp && line.entry.key != *stamp)) break;
    if (at > 0) by_key_.emplace(line.entry.key, line.entry.sums);
  }
  return static_cast<int64_t>(at);
}

void ReferenceSums::keep_in(const fs::path& path, std::optional<uint64_t> stamp, Job& job) {
  int64_t sound = fs::exists(path) ? read(read_file(path), stamp) : 0;
  // Machines may see a shared folder at different ages.
  const std::vector<std::string> seen = job.all_gather(std::to_string(sound));
  if (std::ranges::count(seen, seen.front()) < std::ssize(seen)) {
    by_key_.clear();
    sound = 0;
  }
  if (job.rank() != 0) return;
  file_ = File::append_to(path);
  file_->truncate(sound);
  if (sound == 0) file_->write(raw_bytes(std::vector{Line({stamp.value_or(0), {}})}));
}

const ReferenceSums::Sums& ReferenceSums::at(uint64_t key) const {
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) throw Error("an algorithm has changed a pair, so the reference's sums do not fit it");
  return found->second;
}

void ReferenceSums::add(std::span<const Entry> entries) {
  std::vector<Line> lines;
  for (const Entry& entry : entries) {
    if (by_key_.emplace(entry.key, entry.sums).second) lines.emplace_back(entry);
  }
  if (file_) file_->write(raw_bytes(lines));
}

void ReferenceSums::close() {
  if (file_) file_->sync();
  file_.reset();
}

}  // namespace trainer
