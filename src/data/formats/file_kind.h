// Tells what files hold: each by itself, and those of a source together.
#pragma once

#include <map>

#include "base/files.h"
#include "tokenize/tokenizer.h"

namespace trainer {

struct FileKind {
  enum class Form : uint8_t {
    kDocument,
    kRecords,     // JSONL
    kNoRecords,   // JSONL with only blank lines
    kJson,        // other JSON: a file of a source tree, or else a data set that cannot be read
    kOddRecords,  // JSON records that cannot be read, such as a list of them or a log; either of those too
    kTable,       // CSV, which is either of those too
    kAsset,       // a picture, a compiled program or the like, which is no text in any form
    kBinary,      // anything else that is not text, and so may hold the data
  };

  Form form = Form::kDocument;
  Content content = Content::kText;  // of the first record
};

// Goes by its own name and first bytes; the files beside it have no say.
// Throws InputError for records that cannot be read, and for text that is not in the encoding.
FileKind examine_file(const fs::path& path, const std::string& encoding);

inline constexpr std::string_view kWhatIsRead = "data may be text or .jsonl, also as .gz or .zst; .npy; .bin; or MDS";

// A source tree has some files that are no prose. In a data set, such files are the data, and what could be read is
// only its README. Their share of the bytes tells which of the two a source is.
class FileCensus {
 public:
  void add(const fs::path& path, FileKind::Form form);
  void add_data(int64_t bytes) { data_bytes_ += bytes; }

  // Throws InputError if the data itself would be skipped, or read as prose. Else notes what is.
  void check(const std::string& source, std::vector<std::string>& notes) const;

 private:
  struct Group {
    int64_t files = 0;
    int64_t bytes = 0;
    std::pair<int64_t, std::string> largest;  // its size and name
  };

  Group group_of(FileKind::Form form) const;
  void refuse_lost_data(const std::string& source) const;

  std::map<FileKind::Form, Group> groups_;
  int64_t data_bytes_ = 0;      // of all that is read as it was meant, apart from descriptions
  int64_t document_bytes_ = 0;  // those of them that are no records
  int64_t description_bytes_ = 0;
};

}  // namespace trainer
