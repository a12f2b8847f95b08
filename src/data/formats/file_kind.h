// Tells what a file holds, from its own name and first bytes. The files beside it have no say.
#pragma once

#include "base/files.h"
#include "data/formats/record.h"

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

// Throws InputError for records that cannot be read, and for text that is not in the encoding.
FileKind examine_file(const fs::path& path, const std::string& encoding);

}  // namespace trainer
