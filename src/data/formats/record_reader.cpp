#include "data/formats/record_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_tree.h"
#include "base/text.h"
#include "data/formats/text_reader.h"
#include "data/listing.h"

namespace trainer {
namespace {

class JsonLinesReader final : public RecordReader {
 public:
  explicit JsonLinesReader(TextReader text) : text_(std::move(text)) {}

  std::optional<RecordText> next() override {
    std::optional<TextReader::Line> line = text_.take_line();
    if (!line) return std::nullopt;
    if (line->text.ends_with('\n')) line->text.pop_back();
    return RecordText{std::move(line->text), line->number};
  }
  int64_t file_bytes_read() const override { return text_.file_bytes_read(); }

 private:
  TextReader text_;
};

bool is_list_of_objects(std::string_view start) {
  if (!start.starts_with('[')) return false;
  const std::string_view inside = trimmed(start.substr(1));
  return inside.starts_with('{') || inside == "]";
}

// Whether an object opens the text, and its line is not one of JSONL: it calls for more, or the next is indented.
bool has_object_over_lines(std::string_view start) {
  const size_t end = start.find('\n');
  if (!start.starts_with('{') || end == std::string_view::npos) return false;
  const char last = trimmed(start.substr(0, end)).back();
  return last == '{' || last == '[' || last == ',' || (last != '}' && start.substr(end).starts_with("\n "));
}

// A parser counts from the record's first byte, which is no help in a record of many lines, or a line of many records.
void refuse_broken_json(const std::string& file, const RecordText& record) {
  try {
    json_tree(record.json);
  } catch (const Json::parse_error& error) {
    const std::string_view read = std::string_view(record.json).substr(0, error.byte - 1);
    throw InputError("{}: line {}, record {}: broken JSON: {}{}", file, record.line + std::ranges::count(read, '\n'),
                     record.number, why_not_json(record.json, error.byte, error),
                     error.byte > record.json.size() ? "; the file may be truncated" : "");
  } catch (const Json::exception&) {
    // These and the next have no position, so the caller's message is as good.
  } catch (const InputError&) {
  }
}

}  // namespace

std::optional<RecordFormat> columnar_format_of(const fs::path& path) {
  // Spark and Dask leave these beside the data: footers without rows.
  if (path.filename() == "_metadata" || path.filename() == "_common_metadata") return std::nullopt;
  Decompressor file(path);
  std::string start(8, '\0');
  start.resize(file.read(start));
  const std::string extension = extension_of(path);
  std::optional<RecordFormat> format;
  // A page and a footer both open with Thrift's mark for a first field that is a number.
  if (start.starts_with("PAR1\x15") || extension == ".parquet") format = RecordFormat::kParquet;
  if (start == std::string_view("ARROW1\0\0", 8) || extension == ".arrow") format = RecordFormat::kArrow;
  if (format && file.is_compressed()) throw InputError("{}: decompress it first", path.string());
  return format;
}

std::optional<RecordFormat> text_format_of(const fs::path& path, std::string_view start, const FieldNames& fields) {
  start = trimmed(start);
  if (is_list_of_objects(start) || has_object_over_lines(start)) return RecordFormat::kJson;
  if (start.starts_with('{')) return std::nullopt;
  const std::string extension = extension_of(path), name = lower_case(path.filename().string());
  // Spreadsheets save tabs as .txt, and shards have their number at the end.
  const bool may_be_table = extension.empty() || extension == ".txt" || extension == ".tab" ||
                            name.find(".csv") != std::string::npos || name.find(".tsv") != std::string::npos;
  const bool is_table = extension == ".csv" || extension == ".tsv" ||
                        (may_be_table && is_header_of_records(start.substr(0, start.find_first_of("\r\n")), fields));
  return is_table ? std::optional(RecordFormat::kCsv) : std::nullopt;
}

std::unique_ptr<RecordReader> open_records(const fs::path& path, const FileOptions& options) {
  if (const auto format = columnar_format_of(path)) return open_columnar_records(path, *format);
  TextReader text(path, options.encoding);
  const std::string start = text.start();
  if (start.starts_with("```")) throw InputError("{} is in a Markdown fence; remove the lines with ```", path.string());
  if (start.starts_with("//") || start.starts_with("/*"))
    throw InputError("{} opens with a comment, which a file of records may not have", path.string());
  const std::optional<RecordFormat> format = text_format_of(path, start, options.fields);
  if (!format) return std::make_unique<JsonLinesReader>(std::move(text));
  return format == RecordFormat::kCsv ? open_csv_records(path, options) : open_json_records(path, options.encoding);
}

Json parse_record(std::string_view line) {
  // The parser would take a zero byte for the end of the line, and so lose whatever follows it.
  if (line.find('\0') != std::string_view::npos) throw InputError("it holds a zero byte; {}", kEncodingAdvice);
  if (!line.starts_with('{')) throw InputError("each line must be one JSON object, {{...}}");
  try {
    // The text goes to other programs as it is, so it may not have the comments that `parse_json` allows.
    return json_tree(line);
  } catch (const Json::parse_error& error) {
    throw InputError("broken JSON: {}", why_not_json(line, error.byte, error));
  } catch (const Json::exception& error) {
    throw InputError("broken JSON: {}", plain_reason(error));
  }
}

void refuse_record(const std::string& file, const RecordText& record, const InputError& error) {
  if (!record.empty_cell.empty()) {
    throw InputError("{}: line {}, whose {} is empty: {}", file, record.line, quote(record.empty_cell), error.what());
  }
  if (record.number == 0) throw InputError("{}: line {}: {}", file, record.line, error.what());
  if (record.line == 0) throw InputError("{}: row {}: {}", file, record.number, error.what());
  refuse_broken_json(file, record);
  throw InputError("{}: line {}, record {}: {}", file, record.line, record.number, error.what());
}

}  // namespace trainer
