#include "data/input.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/text.h"
#include "data/listing.h"
#include "data/text_reader.h"
#include "storage/mds.h"

namespace trainer {
namespace {

constexpr size_t kTaskBytes = 256 << 10;
// How much of the text on either side of a part its task gets too. A tokenizer looks that far at most.
constexpr size_t kContextBytes = 4 << 10;

using Submit = std::function<void(TokenTask, int64_t)>;

std::string place_of(const std::string& name, int64_t line) { return fmt::format("{}: line {}", name, line); }

// Nothing if the file has only blank lines.
std::optional<Content> first_records_content(TextReader& reader, const std::string& name) {
  const std::optional<TextReader::Line> line = reader.take_line();
  if (!line) return std::nullopt;
  return at_place(place_of(name, line->number), [&] { return Record::parse(line->text).content(); });
}

// Runs on the tasks' threads.
struct Encoding {
  const Input& input;
  const Tokenizer& tokenizer;
  int64_t vocab;

  void add(const Record& record, Tokens& tokens) const {
    if (input.content == Content::kIds) return tokens.add(record.row(vocab));
    if (input.content == Content::kConversations) return tokens.add(tokenizer.encode_conversation(record));
    if (!record.text) throw InputError("it has no \"text\" string, as the first record has");
    if (tokenizer.first_unreadable(*record.text)) throw InputError("it is not UTF-8");
    tokenizer.begin_document(tokens.values);
    tokenizer.encode(*record.text, 0, record.text->size(), tokens.values);
    tokenizer.end_document(tokens.values);
  }

  Tokens of_lines(std::string_view lines, int64_t number) const {
    Tokens tokens;
    for (; !lines.empty(); ++number) {
      const std::string_view line = lines.substr(0, lines.find('\n'));
      lines.remove_prefix(std::min(lines.size(), line.size() + 1));
      if (trimmed(line).empty()) continue;
      at_place([&] { return place_of(input.name, number); }, [&] { add(Record::parse(line), tokens); });
    }
    return tokens;
  }

  Tokens of_samples(int64_t first, int64_t end) const {
    Tokens tokens;
    for (int64_t index = first; index < end; ++index) {
      const MdsSample sample = input.mds->read(index);
      at_place([&] { return sample.place(); }, [&] { add(Record::of(sample), tokens); });
    }
    return tokens;
  }

  // A part with no context before or after it is the document's first or last.
  Tokens of_part(std::string_view text, size_t begin, size_t end, int64_t line) const {
    if (const auto bad = tokenizer.first_unreadable(text.substr(begin, end - begin))) {
      throw InputError("{}: not UTF-8; convert the file, as `iconv -f WINDOWS-1252 -t UTF-8` does",
                       place_of(input.name, line + std::ranges::count(text.substr(0, begin + *bad), '\n')));
    }
    Tokens tokens;
    if (begin == 0) tokenizer.begin_document(tokens.values);
    tokenizer.encode(text, begin, end, tokens.values);
    if (end == text.size()) tokenizer.end_document(tokens.values);
    return tokens;
  }
};

void cut_document(const Encoding& encoding, const Submit& submit) {
  TextReader reader(encoding.input.name);
  for (size_t begin = 0;;) {
    reader.fill(begin + kTaskBytes + 2 * kContextBytes);
    size_t end = 0;
    while ((end = encoding.tokenizer.next_cut(reader.text(), std::min(begin + kTaskBytes, reader.text().size()))) +
                   kContextBytes >
               reader.text().size() &&
           !reader.ended()) {
      reader.widen("a stretch of text that this tokenizer cannot cut");
    }
    submit([=, text = std::string(reader.text().substr(0, end + kContextBytes)),
            line = reader.line()] { return encoding.of_part(text, begin, end, line); },
           reader.file_bytes_read());
    if (end == reader.text().size()) return;
    reader.advance(end - kContextBytes);
    begin = kContextBytes;
  }
}

void cut_lines(const Encoding& encoding, const Submit& submit) {
  for (TextReader reader(encoding.input.name); !reader.ended() || !reader.text().empty();) {
    const int64_t number = reader.line();
    TokenTask task = [=, lines = reader.take_lines(kTaskBytes)] { return encoding.of_lines(lines, number); };
    submit(std::move(task), reader.file_bytes_read());
  }
}

void cut_shards(const Encoding& encoding, const Submit& submit) {
  const MdsReader& mds = *encoding.input.mds;
  const std::span<const int64_t> starts = mds.shard_starts();
  const int64_t shards = std::ssize(starts) - 1;
  for (int64_t shard = 0, done = 0; shard < shards; done += mds.shard_bytes(shard++)) {
    mds.prefetch({shard, std::min(shard + 1, shards - 1)});
    const int64_t per_task =
        ceil_div(starts[shard + 1] - starts[shard], mds.shard_bytes(shard) / int64_t{kTaskBytes} + 1);
    for (int64_t first = starts[shard]; first < starts[shard + 1]; first += per_task) {
      submit([=, end = std::min(first + per_task, starts[shard + 1])] { return encoding.of_samples(first, end); },
             done);
    }
  }
  mds.prefetch({});
}

}  // namespace

std::optional<Input> Input::examine(const fs::path& path, bool is_alone, bool& is_binary) {
  TextReader reader(path);
  const std::string name = path.string();
  const std::string extension = extension_of(path);
  const auto as_records = [&]() -> std::optional<Input> {
    const auto content = first_records_content(reader, name);
    return content ? std::optional(Input{name, Form::kJsonLines, *content}) : std::nullopt;
  };
  const bool is_part = lower_case(path.filename().string()).find(".jsonl.") != std::string::npos;  // as `split` has it
  // Data sets are often saved as JSON lines under the name .json. On its own, such a file can be meant no other way.
  if (extension == ".jsonl" || is_part || extension == ".ndjson" || (extension == ".json" && is_alone))
    return as_records();
  reader.fill(8192);
  is_binary = reader.text().find('\0') != std::string_view::npos;
  if (is_binary) return std::nullopt;
  try {
    // Whatever its name, a file on its own that opens with a record is no prose. Among others it may be an example.
    if (extension == ".json" || (is_alone && trimmed(reader.text()).starts_with('{'))) return as_records();
  } catch (const InputError&) {
    // Then it is a document, like the other files of a source tree.
  }
  return Input{name};
}

int64_t Input::size() const {
  if (!mds) return static_cast<int64_t>(fs::file_size(name));
  int64_t bytes = 0;
  for (int64_t shard = 0; shard + 1 < std::ssize(mds->shard_starts()); ++shard) bytes += mds->shard_bytes(shard);
  return bytes;
}

void Input::stamp(Hasher& hasher) const {
  if (mds) return mds->stamp(hasher);
  struct stat status {};
  if (::stat(name.c_str(), &status) != 0) throw InputError("{} has gone", name);
  // Copying can keep the time of modification, but not the time of change.
  hasher.add(status.st_size).add(status.st_mtim.tv_sec).add(status.st_ctim.tv_sec).add(status.st_ctim.tv_nsec);
}

void cut_into_tasks(const Input& input, const Tokenizer& tokenizer, int64_t vocab, const Submit& submit) {
  const auto cut = input.form == Input::Form::kDocument    ? cut_document
                   : input.form == Input::Form::kJsonLines ? cut_lines
                                                           : cut_shards;
  cut({input, tokenizer, vocab}, submit);
}

}  // namespace trainer
