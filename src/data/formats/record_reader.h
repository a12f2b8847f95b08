// Files of records. Whatever the format, a record comes out as the text of a JSON object, as a line of JSONL is.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/files.h"
#include "data/formats/field_names.h"

namespace trainer {

enum class RecordFormat : uint8_t {
  kJsonLines,
  kJson,  // a list of objects, or objects that span lines
  kCsv,   // with any separator
  kParquet,
  kArrow,
};

struct RecordText {
  std::string json;             // not yet checked
  int64_t line = 0;             // where it begins, from 1, in a file of text
  int64_t number = 0;           // among the records, from 1, where the line does not single it out
  std::string empty_cell = {};  // in a table, a field that it lacks for that reason
};

class RecordReader {
 public:
  virtual ~RecordReader() = default;

  // Nothing at the end. Errors name the file, and the line or row.
  virtual std::optional<RecordText> next() = 0;
  virtual int64_t file_bytes_read() const = 0;
};

// Parquet or Arrow, if a file's name or its first bytes say so.
std::optional<RecordFormat> columnar_format_of(const fs::path& path);
// What the name or the start of a file's text says, if anything. Lines that are JSON objects say nothing.
std::optional<RecordFormat> text_format_of(const fs::path& path, std::string_view start, const FieldNames& fields);

// A file that shows no other format is read as JSONL.
std::unique_ptr<RecordReader> open_records(const fs::path& path, const FileOptions& options);

// A record's text, without space around it, as a tree. Throws InputError without a place.
Json parse_record(std::string_view line);

// Throws the error again, with the file and the record's place in it.
[[noreturn]] void refuse_record(const std::string& file, const RecordText& record, const InputError& error);

// As at_place, for work on a record.
template <class Work>
auto at_record(const std::string& file, const RecordText& record, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    refuse_record(file, record, error);
  }
}

// The readers of the formats.
std::unique_ptr<RecordReader> open_json_records(const fs::path& path, const std::string& encoding);
std::unique_ptr<RecordReader> open_csv_records(const fs::path& path, const FileOptions& options);
std::unique_ptr<RecordReader> open_columnar_records(const fs::path& path, RecordFormat format);

// Whether a line is a table's header: names alone, among them one that training reads or that is usual in its place.
bool is_header_of_records(std::string_view line, const FieldNames& fields);

// Why this installation cannot read Parquet and Arrow, if it cannot.
std::optional<std::string> columnar_module_problem();
inline constexpr std::string_view kColumnarAdvice = "build again with scripts/build, which installs Arrow's libraries";

}  // namespace trainer
