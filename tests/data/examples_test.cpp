#include "data/tabular/examples.h"

#include <cmath>

#include "base/random.h"
#include "storage/mds/writer.h"
#include "tests/data/opening.h"
#include "tests/support/catch.h"

namespace trainer {
namespace {

using namespace test;
using namespace std::string_literals;

using Floats = std::vector<float>;
using Examples = std::vector<std::pair<Floats, Floats>>;

constexpr ExampleShape kTwoToThreeClasses{2, 3, /*label_is_class=*/true};
constexpr ExampleShape kTwoToOne{2, 1};

Examples examples_of(const Mixture& data, const std::optional<Shuffle>& shuffle = std::nullopt) {
  Loader loader(data, shuffle);
  const Batch& batch = loader.load({0, 0, data.size()}, std::nullopt);
  Examples examples;
  for (int64_t i = 0; i < batch.size(); ++i) {
    const std::span<const float> features = batch.features(i), answers = batch.answers(i);
    examples.emplace_back(Floats(features.begin(), features.end()), Floats(answers.begin(), answers.end()));
  }
  return examples;
}

struct ExampleFolder : Folder {
  Corpus open(const std::string& json, const ExampleShape& shape, bool for_training = true) {
    notes.clear();
    ExampleCorpus opened = open_examples(options_from(json, *this, SampleKind::kExamples), for_training, shape, model,
                                         std::nullopt, notes);
    schema = opened.schema;
    return std::move(opened.corpus);
  }

  Examples csv(const std::string& text, const ExampleShape& shape, const std::string& keys = "") {
    write("a.csv", text);
    return examples_of(open(R"({"train": "@a.csv")" + keys + "}", shape).train);
  }

  Examples arrays(const std::string& inputs, const std::string& labels, const ExampleShape& shape,
                  const std::string& keys = "") {
    write("x", inputs);
    write("y", labels);
    return examples_of(open(R"({"train": {"path": "@x", "labels": "@y"})" + keys + "}", shape).train);
  }

  // Through its config.json, as a checkpoint keeps it.
  void keep_as_model() {
    model = ExampleSchema::of_model(write("model/config.json", to_text({{"data", schema.to_json()}})).parent_path());
  }

  std::vector<std::string> notes;
  ExampleSchema schema;  // of the last corpus
  std::optional<ExampleSchema> model;
};

std::string idx(char type, const std::vector<char>& shape, const std::string& elements) {
  std::string bytes{0, 0, type, static_cast<char>(shape.size())};
  for (const char extent : shape) bytes += {0, 0, 0, extent};
  return bytes + elements;
}

std::string utf16(std::string_view ascii, bool is_big_endian) {
  std::string bytes = is_big_endian ? "\xfe\xff" : "\xff\xfe";
  for (const char c : ascii) bytes += is_big_endian ? std::string{0, c} : std::string{c, 0};
  return bytes;
}

}  // namespace

TEST_CASE("a batch counts its examples, and forgets them") {
  Batch batch;
  batch.add_example(Floats{1, 2}, Floats{3});
  batch.add_example(Floats{4, 5}, Floats{6});
  CHECK((batch.has_examples() && batch.size() == 2 && batch.count_targets(0, 2) == 2));
  CHECK((batch.features(1).size() == 2 && batch.features(1)[1] == 5 && batch.answers(1)[0] == 6));
  batch.clear();
  CHECK((!batch.has_examples() && batch.size() == 0));
}

TEST_CASE("IDX images are flattened and scaled, and their classes are one-hot") {
  ExampleFolder folder;
  const std::string images = idx(8, {2, 1, 2}, "\0\xff\x33\x66"s), labels = idx(8, {2}, "\2\0"s);
  const auto refusal = [&](const std::string& x, const std::string& y, const ExampleShape& shape = kTwoToThreeClasses) {
    return refusal_of([&] { folder.arrays(x, y, shape); });
  };
  CHECK(folder.arrays(images, labels, kTwoToThreeClasses) == Examples{{{0, 1}, {0, 0, 1}}, {{0.2F, 0.4F}, {1, 0, 0}}});
  CHECK(folder.arrays(images, labels, kTwoToOne, R"(, "divide_by": 1)") == Examples{{{0, 255}, {2}}, {{51, 102}, {0}}});
  CHECK(folder.arrays(idx(11, {1, 2}, "\1\2\xff\xfe"), idx(13, {1}, "\x3f\xc0\0\0"s), kTwoToOne) ==
        Examples{{{258, -2}, {1.5}}});
  CHECK_THAT(refusal(images.substr(0, images.size() - 1), labels), ContainsSubstring("x: truncated"));
  CHECK_THAT(refusal(images, idx(8, {1}, "\1")), ContainsSubstring("y has 1 label"));
  CHECK_THAT(refusal(images, idx(8, {2}, "\1\3")), ContainsSubstring("example 1: the label 3 is none of"));
  CHECK_THAT(refusal(images, labels, {3, 3, true}), ContainsSubstring("2 inputs, and the model takes 3"));
  CHECK_THAT(refusal(images, labels, {2, 3, false}), ContainsSubstring("1 value, and the model 3 outputs"));
  CHECK_THAT(refusal_of([&] { folder.open(R"({"train": "@x"})", kTwoToOne); }), ContainsSubstring("has no labels"));

  const std::string autoencode = R"({"train": "@x", "autoencode": true})";
  CHECK(examples_of(folder.open(autoencode, {2, 2}).train) == Examples{{{0, 1}, {0, 1}}, {{0.2F, 0.4F}, {0.2F, 0.4F}}});
  CHECK_THAT(refusal_of([&] { folder.open(autoencode, kTwoToOne); }), ContainsSubstring("as many of each"));
}

TEST_CASE("NumPy examples of any type and order") {
  ExampleFolder folder;
  const std::string labels = npy<double>("<f8", "(2,)", {0.5, -1});
  const auto read = [&](const std::string& inputs) { return folder.arrays(inputs, labels, kTwoToOne); };
  const Examples expected{{{1, 2}, {0.5}}, {{3, -4}, {-1}}};
  CHECK(read(npy<float>("<f4", "(2, 1, 2)", {1, 2, 3, -4})) == expected);
  CHECK(read(npy<int64_t>("<i8", "(2, 2)", {1, 3, 2, -4}, /*fortran=*/true)) == expected);
  CHECK(read(npy<uint16_t>(">i2", "(2, 2)", {0x100, 0x200, 0x300, 0xfcff})) == expected);
  CHECK(read(npy<uint16_t>("<f2", "(2, 2)", {0x3c00, 0x4000, 0x4200, 0xc400})) == expected);
  CHECK(read(npy<char>("|b1", "(2, 2)", {0, 1, 1, 0}))[0].first == Floats{0, 1});
  const auto refusal = [&](const std::string& inputs) { return refusal_of([&] { read(inputs); }); };
  CHECK_THAT(refusal(npy<float>("<f4", "(2, 2)", {1, 2, NAN, 4})), ContainsSubstring("example 1: an input is nan"));
  CHECK_THAT(refusal(npy<double>("<f8", "(2, 2)", {1e300, 2, 3, 4})), ContainsSubstring("no finite float32"));
  CHECK_THAT(refusal(npy<float>("<f4", "(2, 1, 2)", {1, 2, 3, 4}, true)), ContainsSubstring("Fortran order"));
  CHECK_THAT(refusal(npy<double>("<c8", "(2, 2)", {1, 2, 3, 4})), ContainsSubstring("'<c8'"));
}

TEST_CASE("CSV reads alike however a spreadsheet saved it") {
  const std::string text =
      GENERATE("a,b,kind\n1.5,-2,dog\n3,4e2,cat\n"s, "1.5,-2,dog\n3,400,cat"s,
               "\xef\xbb\xbf\"a\",\"b\nb\",\"kind\"\r\n\"1.5\",\"-2\",\"dog\"\r\n3,400,cat\r\n"s,
               "a;b, in cm;kind;;\r\n1,5;-2;dog;;\r\n;;;;\r\n3;400,0;cat;;\r\n;;;;\r\n"s,
               "a,b,kind\r\"1,5\",-2,dog\r3,400,cat\r"s, "sep=:\na:b:kind\n1.5:-2:dog\n3:400:cat\n"s,
               "Label, a, b\ndog, 1.5, -2\ncat , +3, 400\n"s, "Animals,,,\n\n,a,b,kind\n,1.5,-2,dog\n,3,400,cat\n"s,
               "# a b kind\n  1.5   -2 dog\n  3.0  400 cat\n"s);
  CAPTURE(text);
  CHECK(ExampleFolder().csv(text, kTwoToThreeClasses) == Examples{{{1.5, -2}, {0, 1, 0}}, {{3, 400}, {1, 0, 0}}});
}

TEST_CASE("CSV is in the encoding that the config names") {
  const Examples expected{{{1.5, -2}, {0, 1, 0}}, {{3, 400}, {1, 0, 0}}};
  const std::string text = "a\tb\tkind\r\n1,5\t-2\tdog\r\n3\t400\tcat\r\n";
  for (const std::string& bytes : {utf16(text, false), utf16(text, true), utf16(text, false).substr(2)}) {
    CHECK(ExampleFolder().csv(bytes, kTwoToThreeClasses, R"(, "encoding": "utf-16")") == expected);
    CHECK_THAT(refusal_of([&] { ExampleFolder().csv(bytes, kTwoToThreeClasses); }), ContainsSubstring("data.encoding"));
  }
  CHECK(ExampleFolder().csv("1.5,-2,\xe9lan\n3,400,cat\n", kTwoToThreeClasses, R"(, "encoding": "cp1252")") ==
        expected);
}

TEST_CASE("totals in a table are no examples") {
  const std::string rows = "a,1,10.5\nb,2,20\nc,4,30\nd,9,40\n";
  const auto size = [](const std::string& table) {
    return ExampleFolder().csv("name,x,label\n" + table, {1, 1}, R"(, "ignore_columns": "name")").size();
  };
  for (const char* total : {"Total,16,100.5\n", "TOTAL:,,100.5\n", ",16,100.5\n", "Yhteens\xc3\xa4,16,100.5\n",
                            "Grand Total,3,7\n", "Sum,16,100.5\nAverage,4,25.1\n", "Average,4,25\n",
                            ",16,100.5\nMean,4,25.1\n", "Total,16,100.5\nMedian,3,25\nMax,9,40\n"}) {
    CAPTURE(total);
    CHECK(size(rows + total) == 4);
  }
  CHECK(size("Total,16,100.5\n" + rows) == 4);
  CHECK(size("a,1,2\nb,2,3\nNorth Total,3,5\nc,4,1\nd,4,2\nSouth Total,8,3\nTotal,11,8\n") == 4);
  CHECK(size(rows + "e,16,99\n") == 5);
  CHECK(size(rows + "Max,3,7\nTotal,19,107.5\n") == 5);
  CHECK(size(rows + "average,4,25\naverage,5,20\n") == 6);
  CHECK(size("Total Recall,3,7\n" + rows + "Average,4,26\n") == 6);
  CHECK(size("a,1,1\nb,2,2\nc,3,3\nd,6,6\n") == 4);
}

TEST_CASE("a guessed label must vary, and be the only likely one") {
  ExampleFolder folder;
  const std::string pixels = "1,5,0\n2,6,0\n0,7,0\n";
  CHECK_THAT(refusal_of([&] { folder.csv(pixels, kTwoToThreeClasses); }),
             ContainsSubstring("column 3 is the same in every example"));
  CHECK_THAT(refusal_of([&] { folder.csv(pixels, kTwoToOne); }),
             ContainsSubstring("column 3 is the same in every example"));
  CHECK(folder.csv(pixels, kTwoToThreeClasses, R"(, "label_column": 3)").size() == 3);
  folder.write("by-class/0.csv", pixels);
  folder.write("by-class/1.csv", "4,4,1\n");
  CHECK(folder.open(R"({"train": "@by-class"})", kTwoToThreeClasses).train.size() == 4);
  CHECK_THAT(refusal_of([&] { folder.csv("Class,a,b\n1,5,0\n2,6,1\n", kTwoToThreeClasses); }),
             ContainsSubstring(R"(the label may be column 1 ("Class") or the last)"));
}

TEST_CASE("later data is held to the model's columns, classes and scale") {
  ExampleFolder folder;
  folder.csv("kind,id,a,b\ncat,1,10,20\ndog,2,30,40\nemu,3,50,60\n", kTwoToThreeClasses,
             R"(, "label_column": "kind", "ignore_columns": "id", "divide_by": 10)");
  folder.keep_as_model();
  const Examples expected{{{1, 2}, {0, 0, 1}}};
  for (const char* table : {"b,a,kind\n20,10,emu\n", "a,note,Kind,b\n10,x,emu,20\n", "emu,7,10,20\n"})
    CHECK(folder.csv(table, kTwoToThreeClasses) == expected);
  const auto refusal = [&](const char* table, const char* keys = "") {
    return refusal_of([&] { folder.csv(table, kTwoToThreeClasses, keys); });
  };
  CHECK_THAT(refusal("a,c,kind\n1,2,emu\n"), ContainsSubstring(R"(the model is trained on: there is no column "b")"));
  CHECK_THAT(refusal("a,b,id\n1,2,0\n"), ContainsSubstring(R"(there is no column "kind")"));
  CHECK_THAT(refusal("a,b,kind\n1,2,ant\n"), ContainsSubstring(R"("ant" is none of the classes)"));
  CHECK_THAT(refusal("a,b,kind\n1,2,emu\n", R"(, "classes": ["emu", "dog", "cat"])"),
             ContainsSubstring("data.classes: the model's"));
  CHECK_THAT(refusal("a,b,kind\n1,2,emu\n", R"(, "divide_by": 1)"), ContainsSubstring("were divided by 10"));
}

TEST_CASE("a table without a header is matched by place only at the known width") {
  ExampleFolder folder;
  folder.write("wide.csv", "7,1,2,3\n8,4,5,6\n");
  folder.write("a.csv", "1,2,3\n4,5,6\n");
  for (const char* keys : {R"({"train": "@a.csv", "eval": "@wide.csv"})", R"({"train": ["@a.csv", "@wide.csv"]})"})
    CHECK_THAT(refusal_of([&] { folder.open(keys, kTwoToOne); }), ContainsSubstring("its 4 columns cannot be matched"));

  folder.csv("id,price,a,b\n7,3,1,2\n", kTwoToOne, R"(, "label_column": "price", "ignore_columns": "id")");
  folder.keep_as_model();
  CHECK_THAT(refusal_of([&] { folder.csv("3,1,2\n", kTwoToOne); }),
             ContainsSubstring("its 3 columns cannot be matched"));
  CHECK(folder.csv("3,1,2\n", kTwoToOne, R"(, "label_column": 1)") == Examples{{{1, 2}, {3}}});
}

TEST_CASE("fractions are not divided again, nor pixels taken for fractions") {
  ExampleFolder folder;
  const Examples expected{{{0.2F, 1}, {0, 0, 1}}};
  const std::string pixels = "51,255,2\n", fractions = "0.2,1,2\n";
  folder.csv(pixels, kTwoToThreeClasses, R"(, "divide_by": 255)");
  folder.keep_as_model();
  CHECK(folder.csv(pixels, kTwoToThreeClasses) == expected);
  CHECK_THAT(refusal_of([&] { folder.csv(fractions, kTwoToThreeClasses); }), ContainsSubstring("would reach 0.00392"));
  CHECK(folder.csv(fractions, kTwoToThreeClasses, R"(, "divide_by": 1)") == expected);

  folder.keep_as_model();
  CHECK_THAT(refusal_of([&] { folder.csv(pixels, kTwoToThreeClasses); }), ContainsSubstring("would reach 255"));
  CHECK(folder.csv(pixels, kTwoToThreeClasses, R"(, "divide_by": 255)") == expected);
  CHECK(folder.csv("0.2,1.5,2\n", kTwoToThreeClasses).size() == 1);

  folder.model.reset();
  folder.write("b.csv", pixels);
  CHECK_THAT(refusal_of([&] { folder.csv(fractions, kTwoToThreeClasses, R"(, "eval": "@b.csv")"); }),
             ContainsSubstring("b.csv would reach 255"));
}

TEST_CASE("the same pixels are never on two scales") {
  ExampleFolder folder;
  const Examples expected{{{0.2F, 1}, {0, 0, 1}}};
  const std::string images = idx(8, {1, 2}, "\x33\xff"), labels = idx(8, {1}, "\2"), table = "51,255,2\n";
  CHECK(folder.arrays(images, labels, kTwoToThreeClasses) == expected);
  folder.write("a.csv", table);
  CHECK_THAT(refusal_of([&] { folder.arrays(images, labels, kTwoToThreeClasses, R"(, "eval": "@a.csv")"); }),
             ContainsSubstring("x has bytes, which are divided by 255, and"));
  folder.keep_as_model();
  CHECK_THAT(refusal_of([&] { folder.csv(table, kTwoToThreeClasses); }), ContainsSubstring("set it to 255"));
  CHECK(folder.csv(table, kTwoToThreeClasses, R"(, "divide_by": 255)") == expected);
  CHECK(folder.csv("0.2,1,2\n", kTwoToThreeClasses) == expected);

  folder.model.reset();
  folder.csv(table, kTwoToThreeClasses);
  folder.keep_as_model();
  CHECK_THAT(refusal_of([&] { folder.arrays(images, labels, kTwoToThreeClasses); }), ContainsSubstring("set it to 1 "));
}

TEST_CASE("a CSV cell that is no number is refused by line and column") {
  const auto [text, complaint] = GENERATE(table<std::string, std::string>({
      {"a,b,y\n1,2,0\n\n1,NaN,0\n", R"(a.csv: line 4, column 2 ("b"): "NaN" is not a finite number)"},
      {"a,\"b\nb\",y\r\n1,2,0\r\n1,2\r\n", R"(line 4, column 3 ("y"): the cell is empty)"},
      {"1,,0\n1,2,0\n", "line 1, column 2: the cell is empty"},
      {"?,NA,cat\n1,2,dog\n", "line 1, column 1"},
      {"1,2,0\n1,2,5,0\n", "line 2, column 4"},
      {"1,2,0\n1,1e39,0\n", "line 2, column 2: an input is 1e+39"},
      {"1,2,0\n1,2,cat\n", R"(line 2, column 3: "cat" is not)"},
      {"1,2,cat\n1,2,0\n", "line 2, column 3: the label is a number"},
      {"1,2,0\n1,2,1.5\n", "line 2, column 3: the label 1.5 is none of"},
      {"1,5;2;0\n1.234;2;0\n", "line 2, column 1: \"1.234\" is not a finite number; this file's decimal mark is ','"},
      {"1,\"2,345\",0\n", "line 1, column 2: 2,345 may have decimals or thousands"},
      {"1;2.345;0\n", "line 1, column 2: 2.345 may have decimals or thousands"},
      {"1;987;0\n1;2,345;1\n", "line 2, column 2: 2,345 may have decimals or thousands"},
      {"0,1,2\n1,2,0\n", "set data.header"},
      {"1,2,0\n1,\"2,0\n", "line 2, column 2: its quote is never closed"},
      {"1,2,0\n\"1\n\",\"2\"x,0\n", "line 3, column 2: there is text after its closing quote"},
      {"1,2,0\r\n\r\n1,2\" disk,0\r\n", R"(line 3, column 2: "2\" disk" is not)"},
      {"1,2,0\n1,\"a,\"\"b\",0\n", R"(line 2, column 2: "a,\"b" is not)"},
      {"1,2,a\n1,2,b\n1,2,c\n1,2,d\n", "4 classes, and the model has only 3 outputs"},
      {"id,a,b,y\n1,2,3,0\n", "3 inputs, and the model takes 2"},
      {"a,b,y\n", "no example"},
      {",,\n", "it is empty"},
  }));
  const std::string& bytes = text;
  CHECK_THAT(refusal_of([&] { ExampleFolder().csv(bytes, kTwoToThreeClasses); }), ContainsSubstring(complaint));
}

TEST_CASE("the keys say which columns are what") {
  ExampleFolder folder;
  const std::string text = "id,p,q,a,b\nfirst,1,2,30,40\n";
  const auto with = [&](const std::string& keys, const ExampleShape& shape) {
    return folder.csv(text, shape, R"(, "ignore_columns": "id")" + keys);
  };
  CHECK(with("", {2, 2}) == Examples{{{1, 2}, {30, 40}}});
  CHECK_THAT(folder.notes.at(0), ContainsSubstring(R"(column 4 ("a") to column 5 ("b"))"));
  CHECK(with(R"(, "label_column": ["q", 2], "divide_by": 10)", {2, 2}) == Examples{{{3, 4}, {2, 1}}});
  CHECK(with(R"(, "label_column": "p", "classes": [3, 1])", {3, 2, true}) == Examples{{{2, 30, 40}, {0, 1}}});
  CHECK(with(R"(, "label_column": "p", "autoencode": true)", {3, 3}) == Examples{{{2, 30, 40}, {2, 30, 40}}});
  CHECK_THAT(refusal_of([&] { with(R"(, "label_column": "qq")", {3, 1}); }), ContainsSubstring(R"(mean "q"?)"));
  CHECK(folder.csv("0,1,2\n3,4,5\n", kTwoToOne, R"(, "header": true)").size() == 1);
  CHECK(folder.csv("0,1,2\n3,4,5\n", kTwoToOne, R"(, "header": false)").size() == 2);
  CHECK(folder.csv("1,2,yes\n3,4,no\n", {2, 1, true}) == Examples{{{1, 2}, {1}}, {{3, 4}, {0}}});
  CHECK_THAT(refusal_of([&] { with(R"(, "seq_len": 1)", {2, 2}); }), ContainsSubstring("seq_len: unknown key"));
}

TEST_CASE("the answers of a cross-entropy lie from 0 to 1") {
  ExampleFolder folder;
  constexpr ExampleShape kTwoToYesOrNo{2, 1, /*label_is_class=*/true}, kTwoToTwo{2, 2, /*label_is_class=*/true};
  const std::string signs = "1,2,1\n3,4,-1\n", autoencode = R"(, "autoencode": true)";
  CHECK_THAT(refusal_of([&] { folder.csv(signs, kTwoToYesOrNo); }),
             ContainsSubstring("line 2, column 3: the label has -1"));
  CHECK(folder.csv(signs, kTwoToYesOrNo, R"(, "classes": [-1, 1])") == Examples{{{1, 2}, {1}}, {{3, 4}, {0}}});
  CHECK_THAT(refusal_of([&] { folder.csv("1,4\n", kTwoToTwo, autoencode); }),
             ContainsSubstring("line 1, column 2: an input is 4"));
  CHECK(folder.csv("1,4\n", kTwoToTwo, autoencode + R"(, "divide_by": 4)") == Examples{{{0.25, 1}, {0.25, 1}}});
}

TEST_CASE("a class has one number in all files") {
  ExampleFolder folder;
  folder.write("train/1.csv", "a,b,y\n1,1,\xc3\xa9lan\n2,2,\"a \"\"b\"\"\"\n");
  folder.write("train/2.csv", "a,b,y\n3,3,cat\n");
  folder.write("eval.csv", "a;b;y\n4;4;\xc3\xa9lan\n");
  const auto evaluated = [&](const std::string& keys, bool for_training) {
    return examples_of(
        folder.open(R"({"eval": "@eval.csv")" + keys + "}", kTwoToThreeClasses, for_training).eval.at(0).samples);
  };
  const Examples expected{{{4, 4}, {0, 0, 1}}};
  CHECK(evaluated(R"(, "train": "@train")", true) == expected);
  CHECK(evaluated(R"(, "train": "@train")", false) == expected);
  CHECK(evaluated(R"(, "train": "@train", "classes": ["cat", "a \"b\"", "\u00e9lan"])", true) == expected);
  folder.write("decomposed.csv", "a,b,y\n1,1,e\xcc\x81lan\n2,2,fox\n3,3,goat\n");
  CHECK(evaluated(R"(, "train": "@decomposed.csv")", true) == expected);
  CHECK_THAT(refusal_of([&] { evaluated("", false); }), ContainsSubstring("give data.classes or data.train"));
  CHECK_THAT(refusal_of([&] { evaluated(R"(, "train": "@train/2.csv")", true); }),
             ContainsSubstring("eval.csv: line 2"));
  folder.write("eval.csv", "y,b,a\ncat,5,4\n");
  CHECK(evaluated(R"(, "train": "@train")", true) == Examples{{{4, 5}, {0, 1, 0}}});
}

TEST_CASE("MDS examples come from their columns, shard by shard") {
  ExampleFolder folder;
  MdsWriter writer(folder.path() / "mds", {"label", "x"}, /*size_limit=*/400);
  Examples expected;
  for (int32_t i = 0; i < 40; ++i) {
    const Ids label{i % 3}, x{i, -i};
    writer.write(std::vector<std::span<const int32_t>>{label, x});
    expected.emplace_back(Floats(x.begin(), x.end()), Floats(3)).second[i % 3] = 1;
  }
  writer.finish();
  const Corpus corpus = folder.open(R"({"train": "@mds"})", kTwoToThreeClasses);
  CHECK(corpus.train.sources()[0].rows().shard_starts().size() > 1);
  CHECK(examples_of(corpus.train) == expected);
  Examples shuffled = examples_of(corpus.train, Shuffle{1, 2});
  CHECK(shuffled != expected);
  std::ranges::sort(shuffled);
  CHECK(shuffled == expected);
  CHECK_THAT(refusal_of([&] { folder.open(R"({"train": "@mds"})", {2, 2, true}); }), ContainsSubstring("sample 2"));
}

TEST_CASE("a limit on rows that are held out of sorted MDS takes them at random") {
  ExampleFolder folder;
  MdsWriter writer(folder.path() / "mds", {"label", "x"}, /*size_limit=*/400);
  for (int32_t i = 0; i < 300; ++i) {
    const Ids label{i / 100}, x{i, -i};
    writer.write(std::vector<std::span<const int32_t>>{label, x});
  }
  writer.finish();
  const DataOptions options = options_from(R"({"train": "@mds", "eval": 0.3})", folder, SampleKind::kExamples);
  const Corpus corpus =
      open_examples(options, /*for_training=*/true, kTwoToThreeClasses, std::nullopt, /*eval_limit=*/20, folder.notes)
          .corpus;
  const Examples evaluated = examples_of(corpus.eval.at(0).samples);
  std::set<Floats> classes;
  for (const auto& [inputs, answers] : evaluated) classes.insert(answers);
  CHECK((corpus.train.size() == 210 && evaluated.size() == 20 && classes.size() == 3));
  CHECK(std::ranges::is_sorted(evaluated));
}

TEST_CASE("examples are mixed, held out and identified as tokens are") {
  ExampleFolder folder;
  folder.write("a.csv", "1,1,1\n2,2,2\n3,3,3\n4,4,4\n");
  folder.write("b.csv", "5,5,5\n6,6,6\n");
  const Corpus corpus = folder.open(
      R"({"train": [{"path": "@a.csv", "weight": 1}, {"path": "@b.csv", "weight": 3}], "eval": 0.25, "eval_split": "end"})",
      kTwoToOne);
  CHECK(std::ranges::count(examples_of(corpus.train), Examples::value_type{{5, 5}, {5}}) == 3);
  CHECK(examples_of(corpus.eval.at(0).samples) == Examples{{{4, 4}, {4}}, {{6, 6}, {6}}});
  CHECK(folder.open(R"({"train": "@a.csv", "eval": {"path": "@b.csv", "name": "b"}})", kTwoToOne).eval.at(0).name ==
        "b");

  const auto fingerprint = [&](const std::string& text) {
    folder.write("c.csv", text);
    return folder.open(R"({"train": "@c.csv"})", kTwoToOne).train.fingerprint();
  };
  CHECK(fingerprint("1.5,2,3\n") == fingerprint("a;b;c\r\n1,5;2;3\r\n"));
  CHECK(fingerprint("1.5,2,3\n") != fingerprint("1.5,2,4\n"));
  CHECK(fingerprint("1.5,2,3\n") != fingerprint("1.5,1,3\n"));
}

TEST_CASE("a damaged file of examples is read or refused") {
  ExampleFolder folder;
  const std::string originals[] = {"sep=;\r\n\"a\";b;y\r\n1,5;\"2\";3\r\n4;5;6\r\n", utf16("1\t2\t3\n", false),
                                   idx(8, {1, 3}, "abc"), npy<float>("<f4", "(1, 3)", {1, 2, 3})};
  constexpr std::string_view kTelling = "\";,\n\r. 0\xff";
  uint64_t refused = 0;
  for (uint64_t trial = 0; trial < fuzz_trials(); ++trial) {
    std::string bytes = originals[trial % std::size(originals)];
    for (uint64_t edit = 0; edit <= trial / 4 % 3; ++edit) {
      const uint64_t bits = random_bits(trial, edit);
      bytes[bits % bytes.size()] =
          bits >> 63 == 0 ? static_cast<char>(bits >> 32) : kTelling[(bits >> 32) % kTelling.size()];
    }
    refused += refusal_of([&] { folder.csv(bytes, {3, 3}, R"(, "autoencode": true)"); }).empty() ? 0 : 1;
  }
  CHECK((refused > 0 && refused < fuzz_trials()));
}

}  // namespace trainer
