// The `data` section of the config.
#pragma once

#include <variant>

#include "base/options.h"
#include "data/formats/field_names.h"
#include "tokenize/tokenizer.h"

namespace trainer {

enum class SampleKind : uint8_t { kTokens, kExamples, kPrompts, kPairs };

// Whether the data set itself has the ids and their targets.
constexpr bool has_rows(SampleKind kind) { return kind == SampleKind::kTokens || kind == SampleKind::kPairs; }

enum class EvalSplit : uint8_t { kAuto, kEnd, kRandom };
enum class LongRows : uint8_t { kAuto, kCut, kDrop };
enum class Documents : uint8_t { kStream, kMasked, kRows };

LongRows long_rows_named(std::string_view name);
Documents documents_named(std::string_view name);

// A column by its name, or by its number from 1.
using ColumnKey = std::variant<std::string, int64_t>;

struct ExampleOptions {
  std::vector<ColumnKey> label_columns;
  std::vector<ColumnKey> ignored_columns;
  std::optional<bool> header;
  std::vector<std::string> classes;
  bool autoencode = false;
  std::optional<double> divide_by;
  bool standardize = false;
};

struct DataOptions {
  struct Entry {
    std::string path;
    std::string name = {};
    std::optional<double> weight = {};
    std::string labels = {};  // of examples that are an array
    FieldNames fields = {};
  };

  std::vector<Entry> train;
  std::vector<Entry> eval;
  std::vector<Entry> questions;  // the entries that `set_questions_apart` has taken out of `eval`
  double held_out = 0;           // the fraction of each training source that is evaluated on instead
  EvalSplit eval_split = EvalSplit::kAuto;
  uint64_t seed = 0;    // the run's, which chooses the rows that are held out
  int64_t seq_len = 0;  // 0 until the rows have given it, if the config does not
  Documents documents = Documents::kStream;
  LongRows long_rows = LongRows::kAuto;
  std::string encoding = "utf-8";
  TokenizerOptions tokenizer;
  bool has_pairs = false;
  bool pack = false;
  bool shuffle = true;
  int64_t shuffle_shards = 0;
  bool keep_tail = true;
  fs::path cache;
  int64_t cache_bytes = 0;
  ExampleOptions examples;
};

DataOptions read_data_options(Section data, SampleKind kind = SampleKind::kTokens);

}  // namespace trainer
