#include "data/formats/file_census.h"

#include "base/error.h"
#include "base/text.h"
#include "data/formats/text_reader.h"
#include "data/listing.h"

namespace trainer {

using Form = FileKind::Form;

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
