// The merges of byte-pair encoding.
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <functional>
#include <string>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "base/utf8.h"
#include "tokenize/bpe.h"

namespace trainer {
namespace {

constexpr size_t kMostMerges = 1 << 22;
constexpr size_t kJunctions = 1 << 20;
constexpr size_t kCacheEntries = 1 << 15;  // 4 MiB for each thread
constexpr size_t kLargestKeptWorkspace = 1 << 16;

struct alignas(64) CacheEntry {
  static constexpr size_t kCapacity = 29;

  uint64_t owner = 0;
  uint16_t unmerged = 0;
  uint16_t merged = 0;
  std::array<int32_t, kCapacity> ids{};  // the run, then what it becomes
};

// A token in a run that is being merged.
struct Link {
  int32_t id;
  int32_t previous;
  int32_t next;
};

// A merge that was possible when it was queued.
struct Candidate {
  int32_t rank;
  int32_t position;
  int32_t merged;

  bool operator>(const Candidate& other) const {
    return std::tie(rank, position) > std::tie(other.rank, other.position);
  }
};

struct Workspace {
  std::vector<Link> links;
  std::vector<Candidate> heap;
};

uint64_t hash_of_pair(uint64_t left, uint64_t right) { return mix64(left << 32 | right); }

std::atomic<uint64_t> last_serial = 0;

// Older files write "a b", and newer ones ["a", "b"].
std::pair<std::string_view, std::string_view> halves_of(const Field& merge) {
  if (merge.is_text()) {
    const std::string_view text = merge.text();
    if (std::ranges::count(text, ' ') != 1) merge.refuse("must be two tokens with a space between them");
    return {text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)};
  }
  const std::vector<Field> halves = merge.items();
  if (halves.size() != 2) merge.refuse("must be two tokens");
  return {halves[0].text(), halves[1].text()};
}

}  // namespace

Merges::Merges(const Field& definition, const Vocabulary& vocabulary)
    : ends_(vocabulary.id_limit()), joinable_(kJunctions), serial_(++last_serial) {
  for (const auto& [token, id] : vocabulary) ends_[id] = {first_character(token).code, last_character(token).code};
  const std::vector<Field> merges = definition.items(kMostMerges);
  rules_.resize(std::bit_ceil(2 * merges.size() + 1));
  int32_t rank = 0;
  for (const Field& merge : merges) {
    const bool is_header = merge.is_text() && merge.text().starts_with("#version");
    if (!is_header) add(merge, rank++, vocabulary);
  }
}

void Merges::add(const Field& merge, int32_t rank, const Vocabulary& vocabulary) {
  const auto id_of = [&](std::string_view token) {
    const std::optional<int32_t> id = vocabulary.find(token);
    if (!id || token.empty()) merge.refuse("both tokens, and what they join to, must be in the vocabulary");
    return *id;
  };
  const auto [left, right] = halves_of(merge);
  const Rule rule{id_of(left), id_of(right), rank, id_of(std::string(left).append(right))};
  rules_[slot_of(rule.left, rule.right)] = rule;
  joinable_[junction(rule.left, rule.right)] = true;
  empty_ = false;
}

size_t Merges::slot_of(int32_t left, int32_t right) const {
  const size_t mask = rules_.size() - 1;
  for (size_t slot = hash_of_pair(left, right) & mask;; slot = (slot + 1) & mask) {
    const Rule& rule = rules_[slot];
    if (rule.merged == kNone || (rule.left == left && rule.right == right)) return slot;
  }
}

// A merge joins spellings, so it never changes the characters that face a token's neighbours.
size_t Merges::junction(int32_t left, int32_t right) const {
  return hash_of_pair(ends_[left].last, ends_[right].first) % kJunctions;
}

// Going run by run keeps the work small and repetitive even for a tokenizer that takes a whole document for one word.
size_t Merges::apply(std::span<int32_t> word) const {
  if (empty_) return word.size();
  size_t kept = 0;
  for (size_t begin = 0, end = 1; begin < word.size(); begin = end++) {
    while (end < word.size() && may_join(word[end - 1], word[end])) ++end;
    const std::span<int32_t> run = word.subspan(begin, end - begin);
    for (const int32_t id : run.first(merge_remembering(run))) word[kept++] = id;
  }
  return kept;
}

size_t Merges::merge_remembering(std::span<int32_t> run) const {
  if (run.size() == 1) return 1;
  if (run.size() >= CacheEntry::kCapacity) return merge(run);
  thread_local std::vector<CacheEntry> cache(kCacheEntries);
  uint64_t hash = 0;
  for (const int32_t id : run) hash = std::rotl(hash, 7) + id;
  CacheEntry& entry = cache[mix64(hash) % kCacheEntries];
  if (entry.owner == serial_ && entry.unmerged == run.size() && std::equal(run.begin(), run.end(), entry.ids.begin())) {
    std::copy_n(entry.ids.begin() + entry.unmerged, entry.merged, run.begin());
    return entry.merged;
  }

  CacheEntry fresh{.owner = serial_, .unmerged = static_cast<uint16_t>(run.size())};
  std::ranges::copy(run, fresh.ids.begin());
  fresh.merged = merge(run);
  if (run.size() + fresh.merged <= CacheEntry::kCapacity) {
    std::copy_n(run.begin(), fresh.merged, fresh.ids.begin() + fresh.unmerged);
    entry = fresh;
  }
  return fresh.merged;
}

// Always takes the merge of lowest rank, and of those the leftmost.
size_t Merges::merge(std::span<int32_t> run) const {
  if (run.size() > INT32_MAX) throw InputError("a word of 2 GiB or more cannot be tokenized");
  thread_local Workspace kept_workspace;
  Workspace large_workspace;
  Workspace& workspace = run.size() <= kLargestKeptWorkspace ? kept_workspace : large_workspace;
  std::vector<Link>& links = workspace.links;
  std::vector<Candidate>& heap = workspace.heap;

  const auto rule_at = [&](int32_t position) {
    if (position == kNone || links[position].next == kNone) return Rule{};
    return rules_[slot_of(links[position].id, links[links[position].next].id)];
  };
  const auto consider = [&](int32_t position) {
    const Rule rule = rule_at(position);
    if (rule.merged == kNone) return;
    heap.push_back({rule.rank, position, rule.merged});
    std::push_heap(heap.begin(), heap.end(), std::greater{});
  };

  const auto size = static_cast<int32_t>(run.size());
  links.resize(size);
  heap.clear();
  for (int32_t i = 0; i < size; ++i) links[i] = {run[i], i > 0 ? i - 1 : kNone, i + 1 < size ? i + 1 : kNone};
  for (int32_t i = 0; i < size; ++i) consider(i);

  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), std::greater{});
    const Candidate best = heap.back();
    heap.pop_back();
    if (rule_at(best.position).merged != best.merged) continue;
    Link& left = links[best.position];
    left.id = best.merged;
    left.next = std::exchange(links[left.next].next, kNone);
    if (left.next != kNone) links[left.next].previous = best.position;
    consider(left.previous);
    consider(best.position);
  }

  size_t kept = 0;
  for (int32_t position = 0; position != kNone; position = links[position].next) run[kept++] = links[position].id;
  return kept;
}

}  // namespace trainer
