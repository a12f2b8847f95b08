// Which rows are trained on, and which are held out, truncated or dropped.
#include <numeric>

#include "storage/mds/writer.h"
#include "tests/data/opening.h"
#include "tests/support/catch.h"

namespace trainer {
namespace {

using namespace test;

// Row i starts with the id i.
std::string rows_of_lengths(const std::vector<int>& lengths) {
  std::string lines;
  for (size_t i = 0; i < lengths.size(); ++i) lines += to_text({{"input_ids", std::vector(lengths[i] + 1, i)}}) + "\n";
  return lines;
}

Ids first_ids(const Mixture& samples, const std::optional<Shuffle>& shuffle = std::nullopt) {
  Ids ids;
  for (const auto& [tokens, targets] : all_of(samples, shuffle)) ids.push_back(tokens.at(0));
  return ids;
}

Ids sorted(Ids one, const Ids& other = {}) {
  one.insert(one.end(), other.begin(), other.end());
  std::ranges::sort(one);
  return one;
}

Ids counting(int first, int end) {
  Ids ids(end - first);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

fs::path write_mds(const fs::path& path, const std::string& column, int rows, int length) {
  MdsWriter writer(path, {column}, /*size_limit=*/600);
  for (int i = 0; i < rows; ++i) {
    const Ids ids(length + 1, i);
    writer.write(std::vector<std::span<const int32_t>>{ids});
  }
  writer.finish();
  return path;
}

}  // namespace

TEST_CASE("a fraction of rows is a choice by the seed, and of MDS its end") {
  const Folder folder;
  const bool is_mds = GENERATE(false, true);
  DataOptions options = options_for({is_mds ? write_mds(folder.path() / "mds", "tokens", 100, 2)
                                            : folder.write("a.jsonl", rows_of_lengths(std::vector(100, 2)))},
                                    2);
  options.held_out = 0.2;
  const auto held_out = [&](EvalSplit split, uint64_t seed) {
    options.eval_split = split;
    options.seed = seed;
    const Corpus corpus = open(options);
    const Ids train = first_ids(corpus.train);
    Ids eval = first_ids(corpus.eval.at(0).samples);
    CHECK(std::ranges::is_sorted(train));
    CHECK(sorted(train, eval) == counting(0, 100));
    CHECK(sorted(first_ids(corpus.train, Shuffle{1, 2})) == train);
    return sorted(eval);
  };
  const Ids chosen = held_out(EvalSplit::kRandom, 0);
  CHECK((chosen.size() == 20 && chosen.front() < 25 && chosen.back() > 75));
  CHECK(held_out(EvalSplit::kRandom, 1) != chosen);
  CHECK(held_out(EvalSplit::kEnd, 0) == counting(80, 100));
  CHECK(held_out(EvalSplit::kAuto, 0) == (is_mds ? counting(80, 100) : chosen));
}

TEST_CASE("truncation may lose half of bare ids, and a tenth of answers or prepared text") {
  const Folder folder;
  const auto refusal = [&](const fs::path& path, int64_t seq_len, LongRows long_rows = LongRows::kAuto) {
    DataOptions options = options_for({path}, seq_len);
    options.long_rows = long_rows;
    return refusal_of([&] { open(options); });
  };
  const fs::path ids[] = {folder.write("a.jsonl", rows_of_lengths({20, 20})),
                          write_mds(folder.path() / "ids", "input_ids", 30, 20),
                          folder.write("a.npy", npy<int32_t>("<i4", "(2, 21)", Ids(42, 1)))};
  for (const fs::path& path : ids) {
    CHECK(refusal(path, 10).empty());
    CHECK_THAT(refusal(path, 9), ContainsSubstring("loses 55% of the targets. Raise data.seq_len to 20"));
    CHECK(refusal(path, 9, LongRows::kCut).empty());
    CHECK_THAT(refusal(path, 9, LongRows::kDrop), ContainsSubstring("dropping leaves none"));
  }
  const fs::path texts[] = {folder.write("b.jsonl", R"({"prompt": "a", "completion": "nineteen letters..."})"),
                            write_mds(folder.path() / "text", "tokens", 30, 20)};
  for (const fs::path& path : texts) {
    CHECK(refusal(path, 18).empty());
    CHECK_THAT(refusal(path, 17), ContainsSubstring("loses 15% of the targets"));
  }
}

TEST_CASE("dropping long rows moves none between training and evaluation") {
  const Folder folder;
  std::vector<int> lengths(40);
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = i % 2 == 0 ? 3 : 4;
  DataOptions options = options_for({folder.write("a.jsonl", rows_of_lengths(lengths))}, 4);
  options.held_out = 0.25;
  options.long_rows = LongRows::kDrop;
  const Corpus whole = open(options);
  options.seq_len = 3;
  const Corpus dropped = open(options);
  const auto even = [](Ids ids) {
    std::erase_if(ids, [](int32_t id) { return id % 2 != 0; });
    return ids;
  };
  CHECK((!whole.has_dropped_rows && dropped.has_dropped_rows));
  CHECK(first_ids(dropped.train) == even(first_ids(whole.train)));
  CHECK(first_ids(dropped.eval.at(0).samples) == even(first_ids(whole.eval.at(0).samples)));
}

TEST_CASE("evaluation files are left out of training, however they are named") {
  const Folder folder;
  folder.write("set/train.jsonl", rows_of_lengths({1, 1, 1}));
  fs::create_symlink(folder.write("set/valid.jsonl", rows_of_lengths({1, 1})), folder.path() / "link.jsonl");
  write_mds(folder.path() / "mds/train", "tokens", 3, 1);
  write_mds(folder.path() / "mds/valid", "tokens", 2, 1);
  const auto samples = [&](const std::string& train, const std::string& eval) {
    const std::string keys =
        fmt::format(R"({{"train": {}, "eval": {}, "seq_len": 1, "cache": "@cache"}})", train, eval);
    return open(options_from(keys, folder, SampleKind::kTokens)).train.size();
  };
  CHECK(samples(R"("@set")", R"("@set/valid.jsonl")") == 3);
  CHECK(samples(R"("@set/*.jsonl")", R"({"path": "@link.jsonl", "name": "a"})") == 3);
  CHECK(samples(R"("@mds")", R"("@mds/./valid/index.json")") == 3);
  CHECK(samples(R"("@set")", R"("@set/*")") == 5);
  const std::string both = R"(["@set/train.jsonl", {"path": "@set/valid.jsonl", "name": "a"}])";
  CHECK(samples(R"("@set/train.jsonl")", both) == 3);
  CHECK(samples(R"("@set")", R"(["@set", {"path": "@set/valid.jsonl", "name": "a"}])") == 3);
  CHECK_THAT(refusal_of([&] { samples(R"("@set")", both); }), ContainsSubstring("set is in data.eval too"));
  CHECK_THAT(refusal_of([&] { samples(R"("@set/train.jsonl")", R"("@set")"); }),
             ContainsSubstring("train.jsonl is in data.eval too"));
  CHECK_THAT(refusal_of([&] { samples(R"(["@set/train.jsonl", "@link.jsonl"])", R"("@set/valid.jsonl")"); }),
             ContainsSubstring("link.jsonl is in data.eval too"));
}

TEST_CASE("a file that changes under a run is not read") {
  const Folder folder;
  const fs::path stream = folder.write("a.bin", bytes_of<uint16_t>({1, 2, 3}));
  const fs::path shard = write_mds(folder.path() / "mds", "tokens", 3, 1) / "shard.00000.mds";
  for (const auto& [source, file] : {std::pair{stream, stream}, {shard.parent_path(), shard}}) {
    const Corpus corpus = open({source}, 1);
    fs::permissions(file, fs::perms::owner_all);
    CHECK_FALSE(all_of(corpus.train).empty());
    fs::resize_file(file, 0);
    CHECK_THAT(refusal_of([&] { all_of(corpus.train); }), ContainsSubstring(file.string() + " has changed since"));
  }
}

}  // namespace trainer
