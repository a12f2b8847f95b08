#include "data/formats.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "data/jsonl.h"
#include "data/listing.h"
#include "data/npy.h"
#include "data/rows.h"

namespace trainer {
namespace {

constexpr std::string_view kWhatIsRead = "data may be UTF-8 text, .jsonl or .npy";

// These hold training data. Passing one over, or reading it as text, would quietly train on the wrong thing.
constexpr std::string_view kRefusedExtensions[] = {".bin", ".idx", ".mds", ".gz", ".zst",   ".zstd",   ".bz2",
                                                   ".xz",  ".zip", ".npz", ".pt", ".arrow", ".parquet"};

bool looks_binary(const fs::path& path) {
  std::string start(std::min<uintmax_t>(fs::file_size(path), 8192), '\0');
  read_part(path, 0, start);
  return without_byte_order_mark(start, path.string()).find('\0') != std::string_view::npos;
}

// Data sets are often saved as JSON lines under the name .json.
bool starts_with_record(const fs::path& path) {
  try {
    const JsonlFile file(path);
    const JsonlRecord record = file.first() ? file.read(*file.first()) : JsonlRecord{};
    return record.input_ids || record.text;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

SourceFiles::SourceFiles(const std::string& pattern, std::vector<std::string>& notes) : pattern_(pattern) {
  const std::vector<fs::path> files = list_files(pattern);
  if (files.size() == 1 && lower_case(files[0].extension().string()) == ".json") {
    add_jsonl(files[0]);  // on its own it can only be meant as records, so a fault in it is reported
    return;
  }
  std::vector<fs::path> binary;
  for (const fs::path& path : files) {
    if (!add(path)) binary.push_back(path);
  }
  if (binary.size() == files.size()) throw InputError("{} is a binary file; {}", binary[0].string(), kWhatIsRead);
  if (!binary.empty()) {
    notes.push_back(fmt::format("{}: passed over {}, such as {}", pattern, counted(std::ssize(binary), "binary file"),
                                binary[0].string()));
  }
  if (!text_.empty() && !tokenized_.empty()) {
    throw InputError("{} holds both token ids ({}) and text ({}); choose with a pattern such as *{}", pattern,
                     tokenized_[0].first.string(), text_[0].path.string(), tokenized_[0].first.extension().string());
  }
}

bool SourceFiles::add(const fs::path& path) {
  const std::string extension = lower_case(path.extension().string());
  if (extension == ".npy") {
    tokenized_.emplace_back(path, open_npy);
  } else if (extension == ".jsonl" || extension == ".ndjson" || (extension == ".json" && starts_with_record(path))) {
    add_jsonl(path);
  } else if (std::ranges::count(kRefusedExtensions, extension) > 0) {
    throw InputError("{}: {} files cannot be read; {}", path.string(), extension, kWhatIsRead);
  } else if (looks_binary(path)) {
    return false;
  } else {
    text_.push_back({path});
  }
  return true;
}

void SourceFiles::add_jsonl(const fs::path& path) {
  const JsonlFile file(path);
  const std::optional<int64_t> first = file.first();
  if (!first) return;
  const JsonlRecord record = file.read(*first);
  if (record.input_ids) {
    tokenized_.emplace_back(path, open_rows);
  } else if (record.text) {
    text_.push_back({path, /*is_jsonl=*/true});
  } else {
    file.refuse(*first, R"(a record needs a list "input_ids" or a string "text")");
  }
}

std::vector<std::shared_ptr<const Source>> SourceFiles::open(const Reading& reading) const {
  std::vector<std::shared_ptr<const Source>> sources;
  if (is_text()) sources.push_back(open_text(text_, reading));
  for (const auto& [path, open_format] : tokenized_) sources.push_back(open_format(path, reading));
  return sources;
}

}  // namespace trainer
