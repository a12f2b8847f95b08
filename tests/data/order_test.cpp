#include <fmt/ranges.h>

#include <cmath>
#include <map>
#include <set>

#include "base/random.h"
#include "tests/data/opening.h"
#include "tests/support/catch.h"

namespace trainer {

using namespace test;

TEST_CASE("a shuffle is a permutation, and a fair one") {
  for (const int64_t size : {1, 2, 11, 64, 65, 1000}) {
    const Permutation shuffled(size, 7);
    std::set<int64_t> seen;
    for (int64_t i = 0; i < size; ++i) seen.insert(shuffled(i));
    CHECK((std::ssize(seen) == size && *seen.begin() == 0 && *seen.rbegin() == size - 1));
  }
  // All 24 orders of 4 should be equally likely. With 23 degrees of freedom, chi-square passes 60 once in 25,000.
  std::map<int64_t, double> counts;
  for (uint64_t key = 0; key < 24000; ++key) {
    const Permutation order(4, mix64(key));
    ++counts[order(0) * 16 + order(1) * 4 + order(2)];
  }
  double chi_square = 0;
  for (const auto& [order, count] : counts) chi_square += (count - 1000) * (count - 1000) / 1000;
  CHECK(counts.size() == 24);
  CHECK(chi_square < 60);
  CHECK(Permutation(int64_t{5} << 40, 1)((int64_t{5} << 40) - 1) > INT32_MAX);
}

TEST_CASE("shards are shuffled, and then samples within a window of them") {
  constexpr int64_t kShards = 50;
  std::vector<int64_t> starts;
  int64_t size = 0;
  for (int64_t shard = 0; shard < kShards; size += 20 + shard++) starts.push_back(size);
  const auto shard_of = [&](int64_t index) { return *(std::ranges::upper_bound(starts, index) - 1); };

  const PassOrder order(size, starts, 3, /*window_shards=*/8);
  std::set<int64_t> seen;
  int64_t same_shard_as_before = 0;
  for (int64_t position = 0; position < size; ++position) {
    const std::vector<int64_t> window = order.shards_of(order.window_at(position));
    REQUIRE((window.size() == 7 || window.size() == 8));
    REQUIRE(std::ranges::count(window, shard_of(order(position))) == 1);
    seen.insert(order(position));
    same_shard_as_before += position > 0 && shard_of(order(position)) == shard_of(order(position - 1)) ? 1 : 0;
  }
  CHECK((std::ssize(seen) == size && *seen.rbegin() == size - 1));
  CHECK(same_shard_as_before < size / 5);  // about one in seven
  CHECK(order.shards_of(0) != PassOrder(size, starts, 4, 8).shards_of(0));
}

TEST_CASE("a mixture keeps to its weights at every place") {
  const Folder folder;
  DataOptions options =
      options_for({folder.write("a", "aaaaaaa"), folder.write("b", "bb"), folder.write("c", "cccc")}, 1);
  const double shares[] = {0.1, 0.65, 0.25};
  for (size_t source = 0; source < 3; ++source) options.train[source].weight = 40 * shares[source];
  const Mixture mixture = open(options).train;
  REQUIRE(mixture.size() == 13);

  int64_t drawn[3] = {};
  for (int64_t place = 0; place < 5000; ++place) {
    const Mixture::Draw draw = mixture.draw(place / 13, place % 13, /*interleave=*/false);
    REQUIRE(draw.number == drawn[draw.source]++);
    REQUIRE(std::abs(static_cast<double>(draw.number + 1) - shares[draw.source] * static_cast<double>(place + 1)) <= 1);
  }
  const Mixture::Draw far = mixture.draw(1'000'000'000, 0, /*interleave=*/true);
  CHECK(std::abs(static_cast<double>(far.number) - shares[far.source] * 13e9) <= 2);
}

TEST_CASE("without weights, an epoch has each sample of each source once") {
  const Folder folder;
  const Mixture mixture =
      open({folder.write("a", "abcdefg"), folder.write("b", "AB"), folder.write("c", "0123")}, 1).train;
  const Pairs plain = all_of(mixture);
  CHECK((plain[6].first == Ids{'g'} && plain[7].first == Ids{'A'}));
  for (const int64_t epoch : {0, 1, 77}) {
    const Pairs shuffled = all_of(mixture, Shuffle{5, 16}, epoch);
    CHECK((shuffled != plain && std::ranges::is_permutation(shuffled, plain)));
  }
}

TEST_CASE("a row is packed into the fullest sample that has room for it") {
  const Folder folder;
  std::string lines;
  for (const int tokens : {3, 4, 1, 9, 2})
    lines += fmt::format("{{\"input_ids\": [{}]}}\n", fmt::join(Ids(tokens + 1, tokens), ","));
  DataOptions options = options_for({folder.write("a.jsonl", lines)}, 5);
  options.pack = true;
  const Mixture mixture = open(options).train;
  Loader loader(mixture, std::nullopt);
  const Batch::Sample all = loader.load({.count = mixture.size()}, std::nullopt).joined(0, 3);
  CHECK(mixture.size() == 3);
  CHECK(Ids(all.ids.begin(), all.ids.end()) == Ids{3, 3, 3, 2, 2, 4, 4, 4, 4, 1, 9, 9, 9, 9, 9});
  CHECK(Ids(all.positions.begin(), all.positions.end()) == Ids{0, 1, 2, 0, 1, 0, 1, 2, 3, 0, 0, 1, 2, 3, 4});
}

TEST_CASE("reading ahead changes nothing") {
  const Folder folder;
  const Mixture data = open({folder.write("a", "abcdefghij")}, 1).train;
  const SampleRange second{.epoch = 1, .first = 4, .count = 3};
  const auto first_ids = [](const Batch& batch) { return Ids{batch[0].ids[0], batch[1].ids[0], batch[2].ids[0]}; };
  Loader direct(data, Shuffle{5, 16}), ahead(data, Shuffle{5, 16});
  const Ids other_epoch = first_ids(ahead.load({.first = 4, .count = 3}, second));
  const Ids expected = first_ids(direct.load(second, std::nullopt));
  CHECK(first_ids(ahead.load(second, std::nullopt)) == expected);
  CHECK(other_epoch != expected);
}

}  // namespace trainer
