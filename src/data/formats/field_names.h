// `data.fields`: what a file calls the fields that training reads.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace trainer {

class FieldNames {
 public:
  FieldNames() = default;
  // From null, or an object of our names, each with the file's or with null for a field that is not to be read. Throws
  // InputError without a place.
  explicit FieldNames(const Json& given, bool of_pairs = false);

  // Whether the records are read as pairs of answers, which have forms and fields of their own.
  bool are_of_pairs() const { return of_pairs_; }

  // Our name for a field of the file. It is empty for one whose name has gone to another field, or to none.
  std::string_view ours(std::string_view theirs) const;
  // The file's name for one of ours. It is empty if the file has none.
  std::string_view theirs(std::string_view ours) const;
  // By our name. The file's is empty for null.
  const std::map<std::string, std::string, std::less<>>& renamed() const { return renamed_; }
  void rename(const std::string& ours, const std::string& theirs) { renamed_[ours] = theirs; }
  // As a config would give it.
  std::string to_text() const;

 private:
  std::map<std::string, std::string, std::less<>> renamed_;
  bool of_pairs_ = false;
};

// How the files of one source are read.
struct FileOptions {
  std::string encoding = "utf-8";
  FieldNames fields = {};
};

}  // namespace trainer
