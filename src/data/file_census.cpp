#include "data/file_census.h"

#include "base/error.h"
#include "base/text.h"
#include "data/listing.h"
#include "data/text_reader.h"

namespace trainer {

using Form = FileKind::Form;

void FileCensus::add(const fs::path& path, Form form) {
  if (is_description(path) && form != Form::kRecords) return;
  const auto bytes = static_cast<int64_t>(fs::file_size(path));
  if (form == Form::kDocument || form == Form::kRecords) return add_data(bytes);
  Group& group = groups_[form];
  ++group.files;
  group.bytes += bytes;
  group.largest = std::max(group.largest, {bytes, path.string()});
}

FileCensus::Group FileCensus::group_of(Form form) const { return groups_.contains(form) ? groups_.at(form) : Group{}; }

void FileCensus::check(const std::string& source, std::vector<std::string>& notes) const {
  constexpr int64_t kMostPicturesOfReadme = 20;
  const Group binary = group_of(Form::kBinary), assets = group_of(Form::kAsset), tables = group_of(Form::kTable),
              json = group_of(Form::kJson);
  const auto refuse = [&](const Group& group, std::string_view why) {
    throw InputError(
        "{} {}{}", group.largest.second, why,
        group.largest.second == source ? "" : ". If it is no data, name the files that are with a pattern");
  };
  const std::string is_binary = fmt::format("is a binary file; {}; {}", kWhatIsRead, kEncodingAdvice);
  if (10 * binary.bytes > data_bytes_) refuse(binary, is_binary);
  if (data_bytes_ == 0 && (assets.files > kMostPicturesOfReadme || assets.largest.second == source))
    refuse(assets, is_binary);
  if (10 * tables.bytes > data_bytes_) {
    refuse(
        tables,
        R"(is a table, which a transformer would read as prose; write its rows as JSONL, with "text", or "prompt" and "completion")");
  }
  // Source trees have much JSON.
  if (json.bytes > data_bytes_) {
    refuse(
        json,
        R"(is JSON, but not one record on each line with "text", "input_ids", "messages", or "prompt" and "completion"; `jq -c` can write it so)");
  }

  const auto note_on = [&](const Group& one, const Group& other, std::string_view verb, std::string_view noun) {
    if (one.files + other.files == 0) return;
    notes.push_back(fmt::format("{}: {} {}, such as {}", source, verb, counted(one.files + other.files, noun),
                                std::max(one.largest, other.largest).second));
  };
  note_on(binary, assets, "skipped", "binary file");
  note_on(tables, json, "read as documents", "CSV or JSON file");
}

}  // namespace trainer
