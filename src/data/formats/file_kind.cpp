#include "data/formats/file_kind.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "data/formats/record.h"
#include "data/formats/text_reader.h"
#include "data/listing.h"

namespace trainer {
namespace {

using Form = FileKind::Form;

constexpr size_t kStartBytes = 8192;
constexpr std::string_view kAssetExtensions[] = {
    ".png", ".jpg", ".jpeg", ".gif",  ".webp", ".bmp", ".tif",  ".tiff",  ".ico",   ".avif", ".heic", ".psd",
    ".mp3", ".wav", ".ogg",  ".flac", ".mp4",  ".mov", ".webm", ".avi",   ".ttf",   ".otf",  ".woff", ".woff2",
    ".eot", ".pyc", ".o",    ".a",    ".so",   ".dll", ".exe",  ".dylib", ".class", ".jar"};
constexpr std::string_view kTextExtensions[] = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".ndjson"};
constexpr std::string_view kRecordFields[] = {"text",   "input_ids",     "messages",
                                              "prompt", "conversations", "instruction"};

// Text has no zero, unless its encoding has wide characters.
bool is_binary(const fs::path& path, const std::string& encoding) {
  std::string bytes(kStartBytes, '\0');
  bytes.resize(Decompressor(path).read(bytes));
  if (bytes.starts_with("%PDF-")) return true;
  if (bytes.find('\0') == std::string::npos) return false;
  if (std::string text; TextDecoder(encoding).decode(bytes, text) && text.find('\0') == std::string::npos) return false;
  if (std::ranges::count(kTextExtensions, extension_of(path)) > 0) {
    throw InputError("{} is not {} text; {}", path.string(), encoding, kEncodingAdvice);
  }
  return true;
}

bool has_record_field(std::string_view json) {
  return std::ranges::any_of(kRecordFields, [&](std::string_view field) {
    return json.find(fmt::format("\"{}\":", field)) != std::string_view::npos;
  });
}

FileKind records_like(const TextReader::Line& first, const fs::path& path) {
  const auto content = [&] { return Record::parse(first.text).content(); };
  return {Form::kRecords, at_place(fmt::format("{}: line {}", path.string(), first.number), content)};
}

// Whatever a file is called, lines that are JSON objects are no prose. A broken first line does not hide those after
// it.
std::optional<FileKind> examine_as_records(TextReader& reader, const fs::path& path) {
  const auto is_object = [](const std::optional<TextReader::Line>& line) {
    return line && trimmed(line->text).starts_with('{') && Json::accept(line->text);
  };
  const auto first = reader.take_line(), second = reader.take_line(), third = reader.take_line();
  const bool is_several = is_object(second) && (is_object(first) || is_object(third));
  if (!is_several && !is_object(first)) return std::nullopt;
  if (has_record_field(first->text) || (is_several && has_record_field(second->text)))
    return records_like(*first, path);
  return is_several ? std::optional(FileKind{Form::kOddRecords}) : std::nullopt;
}

// Of a file that is not JSONL.
Form form_of_text(std::string_view start, const std::string& extension) {
  const bool is_list = start.starts_with('[') && trimmed(start.substr(1)).starts_with('{');
  const bool has_vague_name = extension.empty() || extension == ".txt";
  // One object under a name of its own may be a notebook or settings.
  const bool has_objects = start.starts_with('{') && (has_vague_name || start.find("\n{") != std::string_view::npos);
  if ((is_list || has_objects) && has_record_field(start)) return Form::kOddRecords;
  if (extension == ".json") return start.empty() ? Form::kNoRecords : Form::kJson;
  if (is_list && has_vague_name) return Form::kJson;
  return extension == ".csv" || extension == ".tsv" ? Form::kTable : Form::kDocument;
}

FileKind examine(const fs::path& path, const std::string& encoding) {
  const std::string extension = extension_of(path), name = lower_case(path.filename().string());
  if (std::ranges::count(kAssetExtensions, extension) > 0 || name == "thumbs.db") return {Form::kAsset};
  if (is_binary(path, encoding)) return {Form::kBinary};

  TextReader reader(path, encoding);
  const bool is_part = name.find(".jsonl.") != std::string::npos;  // as `split` names them
  if (extension == ".jsonl" || extension == ".ndjson" || is_part) {
    const std::optional<TextReader::Line> first = reader.take_line();
    return first ? records_like(*first, path) : FileKind{Form::kNoRecords};
  }

  reader.fill(kStartBytes);
  const std::string start(trimmed(reader.text().substr(0, kStartBytes)));
  if (start.starts_with('{') || start.substr(start.find('\n') + 1).starts_with('{')) {
    if (const auto records = examine_as_records(reader, path)) return *records;
  }
  return {form_of_text(start, extension)};
}

}  // namespace

FileKind examine_file(const fs::path& path, const std::string& encoding) {
  try {
    return examine(path, encoding);
  } catch (const InputError&) {
    // Beside rows a README is skipped, whatever its encoding. Among text it is refused once it is read.
    if (!is_description(path) || extension_of(path) == ".json") throw;
    return {Form::kDocument};
  }
}

void FileCensus::add(const fs::path& path, Form form) {
  const auto bytes = static_cast<int64_t>(fs::file_size(path));
  if (is_description(path) && form != Form::kRecords) {
    description_bytes_ += bytes;
    return;
  }
  if (bytes == 0 && form != Form::kAsset) form = Form::kNoRecords;
  if (form == Form::kDocument) document_bytes_ += bytes;
  if (form == Form::kDocument || form == Form::kRecords) return add_data(bytes);
  Group& group = groups_[form];
  ++group.files;
  group.bytes += bytes;
  group.largest = std::max(group.largest, {bytes, path.string()});
}

FileCensus::Group FileCensus::group_of(Form form) const { return groups_.contains(form) ? groups_.at(form) : Group{}; }

void FileCensus::refuse_lost_data(const std::string& source) const {
  const Group binary = group_of(Form::kBinary), assets = group_of(Form::kAsset), tables = group_of(Form::kTable),
              json = group_of(Form::kJson), odd = group_of(Form::kOddRecords), empty = group_of(Form::kNoRecords);
  const auto refuse = [&](const Group& group, std::string_view why) {
    throw InputError(
        "{} {}{}", group.largest.second, why,
        group.largest.second == source ? "" : ". If it is no data, name the files that are with a pattern");
  };
  const std::string is_binary = fmt::format("is a binary file; {}; {}", kWhatIsRead, kEncodingAdvice);
  const bool has_only_descriptions = data_bytes_ == document_bytes_ && 10 * data_bytes_ <= description_bytes_;
  if (10 * binary.bytes > data_bytes_ || (has_only_descriptions && binary.files > 0)) refuse(binary, is_binary);
  if (10 * tables.bytes > data_bytes_) {
    refuse(
        tables,
        R"(is a table, which a transformer would read as prose; write its rows as JSONL, with "text", or "prompt" and "completion")");
  }
  constexpr std::string_view kNoJsonl =
      R"(is JSON, but its records must each be one line with "text", "input_ids", "messages", or "prompt" and "completion"; `jq -c '.[]'` writes a list so, and `jq -c '.'` other records)";
  if (10 * odd.bytes > data_bytes_) refuse(odd, kNoJsonl);
  if (json.bytes > data_bytes_) refuse(json, kNoJsonl);  // source trees have much of it
  if (has_only_descriptions && assets.files > 0) refuse(assets, is_binary);
  if (has_only_descriptions && description_bytes_ > 0 && empty.files > 0) {
    refuse(empty, "is empty, which leaves little but a README or the like");
  }
}

void FileCensus::check(const std::string& source, std::vector<std::string>& notes) const {
  refuse_lost_data(source);
  const auto note_on = [&](std::initializer_list<Form> forms, std::string_view verb, std::string_view noun) {
    Group all;
    for (const Form form : forms) {
      all.files += group_of(form).files;
      all.largest = std::max(all.largest, group_of(form).largest);
    }
    if (all.files > 0)
      notes.push_back(fmt::format("{}: {} {}, such as {}", source, verb, counted(all.files, noun), all.largest.second));
  };
  note_on({Form::kBinary, Form::kAsset}, "skipped", "binary file");
  note_on({Form::kTable, Form::kJson, Form::kOddRecords}, "read as documents", "CSV or JSON file");
}

}  // namespace trainer
