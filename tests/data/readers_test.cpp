#include <map>
#include <set>

#include "base/random.h"
#include "data/corpus.h"
#include "data/listing.h"
#include "data/loader.h"
#include "tests/support/catch.h"
#include "tests/support/folder.h"

namespace trainer {
namespace {

using Ids = std::vector<int32_t>;
using Samples = std::vector<std::pair<Ids, Ids>>;  // tokens and targets
using test::Folder;
using test::refusal_of;

Samples all_of(const Dataset& data) {
  Batch batch;
  Samples samples;
  for (int64_t i = 0; i < data.size(); ++i) {
    data.append(i, batch);
    samples.push_back({{batch[i].ids.begin(), batch[i].ids.end()}, {batch[i].targets.begin(), batch[i].targets.end()}});
  }
  return samples;
}

Corpus open(const std::vector<fs::path>& paths, int64_t seq_len, double held_out = 0, int64_t vocab = 100000) {
  DataOptions options{.held_out = held_out};
  for (const fs::path& path : paths) options.train.push_back({path});
  std::vector<std::string> notes;
  return CorpusFiles(options, /*for_training=*/true, notes).open({seq_len, vocab, notes}, std::nullopt);
}

Samples read(const fs::path& path, int64_t seq_len) { return all_of(open({path}, seq_len).train); }

template <class T>
std::string npy(const std::string& type, const std::string& shape, const std::vector<T>& values, bool fortran = false) {
  const std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}\n", type, fortran ? "True" : "False", shape);
  return std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(header.size()) + '\0' + header +
         std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
}

}  // namespace

TEST_CASE("a folder of text is one stream, in byte order of its paths") {
  const Folder folder;
  folder.write("b.txt", "\xef\xbb\xbfxy");
  folder.write("a/z.txt", "\xc3\xa9");
  folder.write("B.md", "");
  folder.write("c.JSONL", "{\"id\": [1], \"text\": \"\\n\"}");
  folder.write(".git/config", "hidden");
  folder.write("picture.png", std::string("PNG\0", 4));
  fs::create_directory_symlink("..", folder.path() / "a/loop");
  CHECK(read(folder.path(), 4) ==
        Samples{{{256, 0xc3, 0xa9, 256}, {0xc3, 0xa9, 256, 'x'}}, {{'x', 'y', 256, '\n'}, {'y', 256, '\n', 256}}});
  CHECK(list_files(folder.path() / "**/*.txt") == std::vector{folder.path() / "a/z.txt", folder.path() / "b.txt"});
  CHECK_THAT(refusal_of([&] { read(folder.path() / "*.npy", 4); }), ContainsSubstring("no file matches"));
  CHECK_THAT(refusal_of([&] { read(folder.path() / "picture.png", 1); }), ContainsSubstring("binary"));
  CHECK_THAT(refusal_of([&] { read(folder.path() / "b.txt", 3); }), ContainsSubstring("no sample"));
  CHECK_THAT(refusal_of([&] { read(folder.write("wide.txt", "\xff\xfex"), 1); }), ContainsSubstring("UTF-16"));
  CHECK_THAT(refusal_of([&] { read(folder.write("x.txt.gz", "x"), 1); }), ContainsSubstring(".gz"));
}

TEST_CASE("a large text file reads as a small one does") {
  const Folder folder;
  std::string text(3 << 20, 'a');
  text.back() = 'z';
  const Dataset data = open({folder.write("large.txt", text)}, 2).train;
  Batch batch;
  data.append(data.size() - 1, batch);
  CHECK(data.size() == 3 << 19);
  CHECK(Ids(batch[0].targets.begin(), batch[0].targets.end()) == Ids{'z', 256});
}

TEST_CASE("NumPy streams and rows") {
  const Folder folder;
  const std::vector<int64_t> ids = {1, 2, 70000, 4, 5, 6};
  const auto file = [&](const std::string& bytes) { return folder.write("a.npy", bytes); };
  CHECK(read(file(npy("<i8", "(6,)", ids)), 2) == Samples{{{1, 2}, {2, 70000}}, {{70000, 4}, {4, 5}}});
  CHECK(read(file(npy("<i8", "(2, 3)", ids)), 1) == Samples{{{1}, {2}}, {{4}, {5}}});
  CHECK(read(file(npy<uint16_t>("<u2", "(2,)", {50256, 0})), 1) == Samples{{{50256}, {0}}});

  const auto refusal = [&](const std::string& bytes) { return refusal_of([&] { read(file(bytes), 1); }); };
  CHECK_THAT(refusal(npy("<i8", "(7,)", ids)), ContainsSubstring("a.npy: truncated"));
  CHECK_THAT(refusal(npy("<f8", "(6,)", ids)), ContainsSubstring("integers"));
  CHECK_THAT(refusal(npy("<i8", "(1, 2, 3)", ids)), ContainsSubstring("3 dimensions"));
  CHECK_THAT(refusal(npy("<i8", "(2, 3)", ids, true)), ContainsSubstring("column by column"));
  CHECK_THAT(refusal(npy("<i8", "(4611686018427387904, 4)", ids)), ContainsSubstring("impossibly large"));
  CHECK_THAT(refusal(npy<int64_t>("<i8", "(2,)", {1, (1LL << 32) + 1})),
             ContainsSubstring("element 1 is the id 4294967297"));
}

TEST_CASE("JSONL rows, as people save them") {
  const Folder folder;
  const std::string rows =
      "\xef\xbb\xbf"
      R"({"input_ids": [1, 2, 3, 4, 5], "labels": [-100, -100, 3, 4, 5], "meta": {"labels": "x"}})"
      "\r\n\r\n"
      R"({"input_ids": [0, 7.0, 8, 0], "attention_mask": [0, 1, 1, 0]})"
      "\n"
      R"({"input_ids": [9], "labels": null})";
  CHECK(read(folder.write("a.jsonl", rows), 3) == Samples{{{1, 2, 3}, {-100, 3, 4}}, {{7}, {8}}, {{}, {}}});

  const auto refusal = [&](const std::string& line) {
    return refusal_of([&] { read(folder.write("a.jsonl", "{\"input_ids\": [1, 2]}\n\n" + line), 3); });
  };
  CHECK_THAT(refusal(R"({"input_ids": [1, 2)"), ContainsSubstring("a.jsonl: line 3: broken JSON"));
  CHECK_THAT(refusal(R"({"input_ids": [1, 100000]})"), ContainsSubstring("line 3: \"input_ids\" holds 100000"));
  CHECK_THAT(refusal(R"({"input_ids": [1, 2], "labels": [1]})"), ContainsSubstring("line 3: \"labels\" has 1"));
  CHECK_THAT(refusal(R"({"input_ids": [[1, 2]]})"), ContainsSubstring("list of whole numbers"));
  CHECK_THAT(refusal(R"({"input_ids": [1.5]})"), ContainsSubstring("list of whole numbers"));
  CHECK_THAT(refusal(R"({"text": "a"})"), ContainsSubstring("line 3: it has no \"input_ids\""));
  CHECK_THAT(refusal("[1, 2]"), ContainsSubstring("one JSON object"));
  CHECK_THAT(refusal_of([&] { read(folder.write("b.jsonl", R"({"input_ids": [1, 2], "labels": [1, -100]})"), 3); }),
             ContainsSubstring("no sample has a target"));
}

TEST_CASE("a damaged file is read or refused, and nothing worse") {
  const Folder folder;
  const std::pair<std::string, std::string> originals[] = {
      {"a.npy", npy<int32_t>("<i4", "(2, 3)", {1, 2, 3, 4, 5, 6})},
      {"a.jsonl", R"({"input_ids": [1, 2, 3], "labels": [1, 2, 3], "attention_mask": [1, 1, 0]})"}};
  for (const auto& [name, original] : originals) {
    int refused = 0;
    for (uint64_t trial = 0; trial < 1000; ++trial) {
      std::string bytes = original;
      bytes[random_bits(trial, 0) % bytes.size()] = original[random_bits(trial, 1) % bytes.size()];
      if (trial % 4 == 0) bytes.resize(random_bits(trial, 2) % bytes.size());
      const fs::path path = folder.write(name, bytes);
      refused += refusal_of([&] { read(path, 2); }).empty() ? 0 : 1;
    }
    CHECK(refused > 500);
  }
}

TEST_CASE("a fraction holds out the end of each source") {
  const Folder folder;
  const Corpus corpus = open({folder.write("a", "abcd"), folder.write("b", "ABCDEFGH")}, 1, 0.25);
  CHECK(corpus.train.size() == 9);
  CHECK(all_of(corpus.eval.at(0).samples) == Samples{{{'d'}, {256}}, {{'G'}, {'H'}}, {{'H'}, {256}}});
}

TEST_CASE("a fingerprint follows the samples, not their place") {
  const Folder folder;
  const auto fingerprint = [&](const char* name, const char* text, double held_out) {
    return open({folder.write(name, text)}, 1, held_out).train.fingerprint();
  };
  CHECK(fingerprint("a", "abcd", 0) == fingerprint("b", "abcd", 0));
  CHECK(fingerprint("a", "abcd", 0) != fingerprint("a", "abxd", 0));
  CHECK(fingerprint("a", "abcd", 0) != fingerprint("a", "abcd", 0.3));
}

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

TEST_CASE("reading ahead changes nothing") {
  const Folder folder;
  const Dataset data = open({folder.write("a", "abcdefghij")}, 1).train;
  const Stretch second{.epoch = 1, .first = 4, .count = 3};
  const auto first_ids = [](const Batch& batch) { return Ids{batch[0].ids[0], batch[1].ids[0], batch[2].ids[0]}; };
  Loader direct(data, 5), ahead(data, 5);
  const Ids other_epoch = first_ids(ahead.load({.first = 4, .count = 3}, second));
  const Ids expected = first_ids(direct.load(second, std::nullopt));
  CHECK(first_ids(ahead.load(second, std::nullopt)) == expected);
  CHECK(other_epoch != expected);
}

}  // namespace trainer
