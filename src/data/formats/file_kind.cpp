#include "data/formats/file_kind.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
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

}  // namespace trainer
