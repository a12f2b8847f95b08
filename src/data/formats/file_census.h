#pragma once

#include <map>

#include "data/formats/file_kind.h"

namespace trainer {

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
