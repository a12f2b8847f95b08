#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/progress.h"
#include "base/text.h"
#include "cli/commands.h"
#include "data/corpus.h"
#include "storage/mds_writer.h"

namespace trainer {
namespace {

// Until there is a model, any id that one could have.
constexpr auto kAnyVocabulary = static_cast<int64_t>(kSize.high);

// The token cache is only a step on the way here, so it lies in the output and goes again.
class ScratchFolder {
 public:
  explicit ScratchFolder(fs::path path) : path_(std::move(path)) {}
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

void require_nothing_in(const fs::path& out) {
  if (!fs::exists(out)) return;
  const auto is_visible = [](const fs::directory_entry& entry) {
    return !entry.path().filename().native().starts_with('.');
  };
  if (!fs::is_directory(out) || std::any_of(fs::directory_iterator(out), {}, is_visible)) {
    throw InputError("--out: {} is there already; name a new or empty folder", out.string());
  }
}

// The flags stand for keys, so they are checked and get their defaults as a config's are.
DataOptions as_options(const PrepareArguments& arguments, const fs::path& cache) {
  ConfigReader reader(Json{{"data",
                            {{"train", arguments.inputs},
                             {"seq_len", arguments.seq_len},
                             {"tokenizer", arguments.tokenizer},
                             {"end_token", arguments.end_token ? Json(*arguments.end_token) : Json()},
                             {"chat_template", arguments.chat_template},
                             {"cache", cache.native()}}}});
  return read_data_options(reader.root().section("data"));
}

// Returns the number of tokens.
int64_t write_rows(const Mixture& samples, bool with_labels, const fs::path& out) {
  MdsWriter writer(out,
                   with_labels ? std::vector<std::string>{"input_ids", "labels"} : std::vector<std::string>{"tokens"});
  ProgressReport progress("writing " + counted(samples.size(), "row"), samples.size());
  int64_t rows = 0;
  int64_t tokens = 0;
  for (const Samples& source : samples.sources()) {
    for (int64_t index = 0; index < source.size(); ++index) {
      Row row = source.rows().read(index);
      if (row.ids.empty()) row = {{0}, {kNoTarget}};  // MDS has no empty array, and one id is no token either
      const std::span<const int32_t> columns[] = {row.ids, row.labels};
      writer.write(std::span(columns).first(with_labels ? 2 : 1));
      tokens += row.tokens();
      progress.reach(++rows);
    }
  }
  writer.finish();
  return tokens;
}

}  // namespace

void prepare_command(const PrepareArguments& arguments) {
  const fs::path out = arguments.out;
  require_nothing_in(out);
  const ScratchFolder scratch(out / ".preparing");
  const DataOptions options = as_options(arguments, scratch.path());
  std::vector<std::string> notes;
  const CorpusFiles files(options, /*for_training=*/true, notes);
  const Tokenizer tokenizer(options.tokenizer, std::nullopt, files.content());
  const Corpus corpus =
      files.open(tokenizer, {options.seq_len, tokenizer.vocab().value_or(kAnyVocabulary), notes}, std::nullopt);
  std::ranges::for_each(notes, note);

  std::error_code error;
  if (fs::create_directories(out, error); error)
    throw InputError("--out: cannot make {}: {}", out.string(), error.message());
  for (const auto& [name, text] : tokenizer.files()) write_file(out / name, text);
  const int64_t tokens = write_rows(corpus.train, !files.trains_on_text_alone(), out);
  fmt::print("{}: {}, {}\n", out.string(), counted(corpus.train.size(), "sample"), counted(tokens, "token"));
}

}  // namespace trainer
