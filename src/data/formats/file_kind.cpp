#include "data/formats/file_kind.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "data/formats/record.h"
#include "data/formats/record_reader.h"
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
constexpr std::string_view kRecordFields[] = {"text",          "input_ids",   "messages", "prompt",
                                              "conversations", "instruction", "chosen"};

// Text has no zero, unless its encoding has wide characters.
bool is_binary(const fs::path& path, const std::string& encoding) {
  std::string bytes(kStartBytes, '\0');
  bytes.resize(Decompressor(path).read(bytes));
  if (bytes.starts_with("%PDF-")) return true;
  if (bytes.find('\0') == std::string::npos) return false;
  if (std::string text; TextDecoder(encoding).decode(bytes, text) && text.find('\0') == std::string::npos) return false;
  if (std::ranges::count(kTextExtensions, extension_of(path)) > 0) {
    throw InputError("{} holds a zero byte, so it is not {} text; {}", path.string(), encoding, kEncodingAdvice);
  }
  return true;
}

bool has_record_field(std::string_view json, const FieldNames& fields) {
  return std::ranges::any_of(kRecordFields, [&](std::string_view field) {
    return json.find(to_text(fields.theirs(field)) + ":") != std::string_view::npos;
  });
}

FileKind examine_first_record(const fs::path& path, const FileOptions& options, bool is_json_lines) {
  const std::optional<RecordText> first = open_records(path, options)->next();
  if (!first) return {Form::kNoRecords};
  const auto content = [&] { return Record::parse(first->json, options.fields).form->content; };
  return {Form::kRecords, at_record(path.string(), *first, content), is_json_lines};
}

// Whatever a file is called, lines that are JSON objects are no prose. A broken first line does not hide those after
// it.
std::optional<Form> form_of_lines(TextReader& reader, const FieldNames& fields) {
  const auto is_object = [](const std::optional<TextReader::Line>& line) {
    return line && trimmed(line->text).starts_with('{') && Json::accept(line->text);
  };
  const auto first = reader.take_line(), second = reader.take_line(), third = reader.take_line();
  const bool is_several = is_object(second) && (is_object(first) || is_object(third));
  if (!is_several && !is_object(first)) return std::nullopt;
  if (has_record_field(first->text, fields) || (is_several && has_record_field(second->text, fields)))
    return Form::kRecords;
  return is_several ? std::optional(Form::kOddRecords) : std::nullopt;
}

// Of a file that is not JSONL.
Form form_of_text(std::string_view start, const fs::path& path, const FieldNames& fields) {
  const std::string extension = extension_of(path);
  const bool is_list = start.starts_with('[') && trimmed(start.substr(1)).starts_with('{');
  const bool has_vague_name = extension.empty() || extension == ".txt";
  // One object under a name of its own may be a notebook or settings.
  const bool has_objects = start.starts_with('{') && (has_vague_name || start.find("\n{") != std::string_view::npos);
  if ((is_list || has_objects) && has_record_field(start, fields)) return Form::kOddRecords;
  if (extension == ".json") return start.empty() ? Form::kNoRecords : Form::kJson;
  if (is_list && has_vague_name) return Form::kJson;
  const bool is_table =
      extension == ".csv" || extension == ".tsv" || text_format_of(path, start, fields) == RecordFormat::kCsv;
  return is_table ? Form::kTable : Form::kDocument;
}

FileKind examine(const fs::path& path, const FileOptions& options) {
  const std::string extension = extension_of(path), name = lower_case(path.filename().string());
  if (std::ranges::count(kAssetExtensions, extension) > 0 || name == "thumbs.db") return {Form::kAsset};
  if (columnar_format_of(path)) return examine_first_record(path, options, /*is_json_lines=*/false);
  if (is_binary(path, options.encoding)) return {Form::kBinary};

  const bool is_part = name.find(".jsonl.") != std::string::npos || name.find(".jsonl-") != std::string::npos;
  if (extension == ".jsonl" || extension == ".ndjson" || is_part)
    return examine_first_record(path, options, /*is_json_lines=*/true);

  TextReader reader(path, options.encoding);
  const std::string start = reader.start();
  const bool has_objects = start.starts_with('{') || start.substr(start.find('\n') + 1).starts_with('{');
  const std::optional<Form> lines = has_objects ? form_of_lines(reader, options.fields) : std::nullopt;
  if (lines == Form::kRecords) return examine_first_record(path, options, /*is_json_lines=*/true);
  return {lines ? *lines : form_of_text(start, path, options.fields)};
}

FileKind examine_file(const fs::path& path, const FileOptions& options) {
  // These list a data set's fields, and so may look like a record.
  if (is_description(path) && lower_case(path.stem().string()).starts_with("dataset_")) return {Form::kDocument};
  try {
    return examine(path, options);
  } catch (const InputError&) {
    // Beside rows a README is skipped, whatever its encoding. Among text it is refused once it is read.
    if (!is_description(path) || extension_of(path) == ".json") throw;
    return {Form::kDocument};
  }
}

int64_t size_of(const fs::path& path) { return static_cast<int64_t>(fs::file_size(path)); }

// Of JSON or a table: what it is as a file of records. If it is none, that is told to `kind`.
std::optional<FileKind> try_as_records(const fs::path& path, const FileOptions& options, FileKind& kind) {
  if (kind.form != Form::kJson && kind.form != Form::kOddRecords && kind.form != Form::kTable) return std::nullopt;
  try {
    return examine_first_record(path, options, /*is_json_lines=*/false);
  } catch (const InputError& error) {
    kind.problem = error.what();
    return std::nullopt;
  }
}

}  // namespace

std::vector<FileKind> examine_files(const std::vector<fs::path>& paths, const FileOptions& options) {
  std::vector<FileKind> kinds;
  std::map<size_t, FileKind> as_records;
  int64_t document_bytes = 0, record_bytes = 0;
  for (const fs::path& path : paths) {
    FileKind& kind = kinds.emplace_back(examine_file(path, options));
    if (is_description(path)) continue;
    if (kind.form == Form::kDocument) document_bytes += size_of(path);
    if (const auto records = try_as_records(path, options, kind)) {
      as_records[kinds.size() - 1] = *records;
      record_bytes += size_of(path);
    }
  }
  const bool is_source_tree = document_bytes > 0 && 10 * record_bytes <= document_bytes;
  if (!is_source_tree) {
    for (const auto& [index, records] : as_records) kinds[index] = records;
  }
  return kinds;
}

void FileCensus::add(const fs::path& path, const FileKind& kind) {
  Form form = kind.form;
  const int64_t bytes = size_of(path);
  if (is_description(path) && form != Form::kRecords) {
    description_bytes_ += bytes;
    return;
  }
  if (bytes == 0 && form != Form::kAsset) form = Form::kNoRecords;
  if (form == Form::kDocument) document_bytes_ += bytes;
  if (form == Form::kRecords && !kind.is_json_lines) other_format_bytes_ += bytes;
  if (form == Form::kDocument || form == Form::kRecords) return add_data(bytes);
  Group& group = groups_[form];
  ++group.files;
  group.bytes += bytes;
  group.largest = std::max(group.largest, {bytes, path.string()});
  if (group.largest.second == path.native()) group.problem = kind.problem;
}

FileCensus::Group FileCensus::group_of(Form form) const { return groups_.contains(form) ? groups_.at(form) : Group{}; }

void FileCensus::refuse_lost_data(const std::string& source) const {
  const Group binary = group_of(Form::kBinary), assets = group_of(Form::kAsset), tables = group_of(Form::kTable),
              json = group_of(Form::kJson), odd = group_of(Form::kOddRecords), empty = group_of(Form::kNoRecords);
  const auto refuse = [&](const Group& group, std::string_view why) {
    throw InputError(
        "{}{}", group.problem.empty() ? fmt::format("{} {}", group.largest.second, why) : group.problem,
        group.largest.second == source ? "" : ". If it is no data, name the files that are with a pattern");
  };
  const std::string is_binary = fmt::format("is a binary file; {}; {}", kWhatIsRead, kEncodingAdvice);
  const bool has_only_descriptions = data_bytes_ == document_bytes_ && 10 * data_bytes_ <= description_bytes_;
  if (10 * binary.bytes > data_bytes_ || (has_only_descriptions && binary.files > 0)) refuse(binary, is_binary);
  // Beside other tables or lists, one that cannot be read is a broken shard, however small it is.
  const int64_t text_bytes = data_bytes_ - other_format_bytes_;
  constexpr std::string_view kNoProse = "would be read as prose";
  if (10 * tables.bytes > text_bytes) refuse(tables, kNoProse);
  if (10 * odd.bytes > text_bytes) refuse(odd, kNoProse);
  if (json.bytes > text_bytes) refuse(json, kNoProse);  // source trees have much of it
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
