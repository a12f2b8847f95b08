#include "data/prompts.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/progress.h"
#include "base/text.h"
#include "data/listing.h"
#include "data/text_reader.h"

namespace trainer {
namespace {

using Check = std::function<void(const Json&)>;

class Prompts final : public Source {
 public:
  explicit Prompts(std::vector<std::string> records) : records_(std::move(records)) {}

  int64_t size() const override { return std::ssize(records_); }
  void append(int64_t index, Batch& batch) const override { batch.add_record(records_[index]); }
  void identify(Hasher& hasher) const override {
    for (const std::string& record : records_) hasher.add(record);
  }

 private:
  std::vector<std::string> records_;
};

Json parse_record(std::string_view line) {
  // The parser would take a zero byte for the end of the line, and so lose whatever follows it.
  if (line.find('\0') != std::string_view::npos) throw InputError("it holds a zero byte; save the file as UTF-8");
  if (!line.starts_with('{'))
    throw InputError("each line must be one JSON object, {{...}}; `jq -c '.[]'` turns a list into such lines");
  try {
    // The text goes to other programs as it is, so it may not have the comments that `parse_json` allows.
    std::ignore = Json::parse(line);
  } catch (const Json::exception& error) {
    throw InputError("broken JSON: {}", plain_reason(error));
  }
  return parse_json(line, "the record");
}

void check_prompt(const Json& record) {
  const auto prompt = record.find("prompt");
  if (prompt == record.end()) throw InputError(R"(a record needs a "prompt")");
  if (!prompt->is_string() && !prompt->is_array()) {
    throw InputError(R"("prompt" must be text or a list of messages, not {})", quote(*prompt));
  }
  if (prompt->empty() || (prompt->is_string() && prompt->get_ref<const std::string&>().empty())) {
    throw InputError(R"("prompt" is empty)");
  }
  if (std::vector<Message> messages; prompt->is_array()) add_messages(*prompt, messages);
}

std::vector<std::string> read_records(const fs::path& path, const Check& check) {
  std::vector<std::string> records;
  TextReader reader(path);
  ProgressReport progress("checking " + path.string(), static_cast<int64_t>(fs::file_size(path)));
  while (const std::optional<TextReader::Line> next = reader.take_line()) {
    std::string line(trimmed(next->text));
    at_place([&] { return fmt::format("{}: line {}", path.string(), next->number); },
             [&] {
               const Json record = parse_record(line);
               check_prompt(record);
               check(record);
             });
    // In valid JSON it can only be space between values, and some programs would take it for the end of a line.
    std::erase(line, '\r');
    records.push_back(std::move(line));
    progress.reach(reader.file_bytes_read());
  }
  return records;
}

std::vector<Dataset> open_entries(std::span<const DataOptions::Entry> entries, const Check& check) {
  std::vector<Dataset> opened;
  for (const DataOptions::Entry& entry : entries) {
    Dataset& rows = opened.emplace_back();
    for (const fs::path& path : list_files(entry.path)) rows.add(std::make_shared<Prompts>(read_records(path, check)));
    if (rows.size() == 0) throw InputError("{} holds no record", entry.path);
  }
  return opened;
}

}  // namespace

Corpus open_prompts(const DataOptions& options, bool for_training, const Check& check,
                    std::optional<int64_t> eval_limit) {
  const auto entries = training_entries(options, for_training);
  const std::vector<Dataset> train = at_place("data.train", [&] { return open_entries(entries, check); });
  const std::vector<Dataset> eval = at_place("data.eval", [&] { return open_entries(options.eval, check); });
  return assemble_corpus(options, for_training, train, eval, eval_limit);
}

}  // namespace trainer
