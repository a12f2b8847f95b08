#include "data/formats.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "data/bin.h"
#include "data/listing.h"
#include "data/mds_rows.h"
#include "data/npy.h"
#include "data/tokenizer_files.h"
#include "storage/mds.h"
#include "storage/remote.h"

namespace trainer {
namespace {

constexpr std::string_view kWhatIsRead = "data may be UTF-8 text or .jsonl, also as .gz or .zst; .npy; .bin; or MDS";

struct BinaryFormat {
  std::string_view extension;
  std::unique_ptr<Source> (*open)(const fs::path&, const Reading&);
};

constexpr BinaryFormat kBinaryFormats[] = {{".npy", open_npy}, {".bin", open_bin}};

// These hold training data. Passing one over, or reading it as text, would quietly train on the wrong thing.
constexpr std::string_view kRefusedExtensions[] = {".bz2", ".xz", ".zip",   ".tar",    ".tgz",
                                                   ".npz", ".pt", ".arrow", ".parquet"};

// Megatron's data is a pair of files, which people name by either, or by what their names share.
Listing list_with_megatron(const std::string& pattern) {
  std::error_code reported_when_listed;
  const bool is_prefix =
      !fs::exists(pattern, reported_when_listed) && fs::exists(pattern + ".idx", reported_when_listed);
  Listing listing = list_data(is_prefix ? pattern + ".idx" : pattern);
  std::set<std::string> files;
  for (const fs::path& path : listing.files) {
    const fs::path data = extension_of(path) == ".idx" ? sibling_with(path, ".bin") : path;
    if (data.empty()) throw InputError("{} has no .bin beside it", path.string());
    files.insert(data);
  }
  listing.files.assign(files.begin(), files.end());
  return listing;
}

// Such files are part of a source tree, or else a data set in a form that is not read as records.
void note_if_read_as_text(std::string_view extension, const std::vector<Input>& inputs, const std::string& source,
                          std::vector<std::string>& notes) {
  const auto is_one = [&](const Input& input) {
    return input.form == Input::Form::kDocument && extension_of(input.name) == extension;
  };
  const auto first = std::ranges::find_if(inputs, is_one);
  if (first == inputs.end()) return;
  const auto count = std::ranges::count_if(inputs, is_one);
  // Where most files are .json, they are meant as records, and this says what is wrong with the first.
  if (bool is_binary = false; 2 * count > std::ssize(inputs)) Input::examine(first->name, /*is_alone=*/true, is_binary);
  notes.push_back(fmt::format("{}: read {} as plain text, not as records, such as {}", source,
                              counted(count, fmt::format("{} file", extension)), first->name));
}

}  // namespace

SourceFiles::SourceFiles(const std::vector<std::string>& patterns, const CacheOptions& downloads,
                         std::vector<std::string>& notes)
    : name_(without_secrets(patterns.front()) + (patterns.size() > 1 ? " and the others" : "")) {
  for (const std::string& pattern : patterns) add_files(pattern, downloads, notes);
  if (text_.empty() && rows_.empty()) throw InputError("{} holds no record", name_);
  if (!text_.empty() && !rows_.empty()) {
    throw InputError("{} holds both {} ({}) and text ({}); choose between them with a pattern", name_,
                     content_ == Content::kConversations ? "conversations" : "token ids", rows_[0].first,
                     text_[0].name);
  }
  for (const std::string_view extension : {".json", ".csv", ".tsv"})
    note_if_read_as_text(extension, text_, name_, notes);
}

void SourceFiles::add_files(const std::string& pattern, const CacheOptions& downloads,
                            std::vector<std::string>& notes) {
  const auto [mds_sets, files] = list_with_megatron(pattern);
  for (const std::string& location : mds_sets) add_mds(location, downloads);
  std::vector<fs::path> binary;
  for (const fs::path& path : files) {
    if (!add_file(path, files.size() == 1)) binary.push_back(path);
  }
  if (binary.empty()) return;
  if (text_.empty() && rows_.empty()) throw InputError("{} is a binary file; {}", binary[0].string(), kWhatIsRead);
  notes.push_back(fmt::format("{}: passed over {}, such as {}", pattern, counted(std::ssize(binary), "binary file"),
                              binary[0].string()));
}

void SourceFiles::add_mds(const std::string& location, const CacheOptions& downloads) {
  const auto mds = std::make_shared<const MdsReader>(location, downloads);
  const std::string name = without_secrets(location);
  if (mds->size() == 0) return;
  const MdsSample first = mds->read(0);
  const Content content = at_place(first.place(), [&] { return Record::of(first).content(); });
  if (content != Content::kIds) return add({name, Input::Form::kMds, content, mds});
  is_streamed_ |= mds->uses_cache();
  if (!prepared_with_ && !is_url(location) && fs::exists(fs::path(location) / kDefinitionFile))
    prepared_with_ = location;
  rows_.emplace_back(name, [=](const TokenCache&, const Reading& reading) { return open_mds_rows(mds, reading); });
}

bool SourceFiles::add_file(const fs::path& path, bool is_alone) {
  const std::string extension = extension_of(path);
  if (extension == ".mds") {
    throw InputError("{} is a shard of an MDS data set, but no index.json comes with it", path.string());
  }
  if (std::ranges::count(kRefusedExtensions, extension) > 0) {
    throw InputError("{}: {} files cannot be read; {}", path.string(), extension, kWhatIsRead);
  }
  if (const auto* format = std::ranges::find(kBinaryFormats, extension, &BinaryFormat::extension);
      format != std::end(kBinaryFormats)) {
    if (lower_case(path.extension().string()) != extension) throw InputError("{}: decompress it first", path.string());
    rows_.emplace_back(path, [=](const TokenCache&, const Reading& reading) { return format->open(path, reading); });
    return true;
  }
  bool is_binary = false;
  if (const auto input = Input::examine(path, is_alone, is_binary)) add(*input);
  return !is_binary;
}

void SourceFiles::add(const Input& input) {
  content_ = std::max(content_, input.content);
  if (input.content == Content::kText) return text_.push_back(input);
  rows_.emplace_back(input.name, [=](const TokenCache& cache, const Reading& reading) {
    return cache.open({&input, 1}, reading);
  });
}

Dataset SourceFiles::open(const TokenCache& cache, Reading reading) const {
  // Enough to find the wrong vocabulary in any file, and little enough that a thousand large ones open at once.
  reading.ids_to_check = std::max<int64_t>(1 << 10, (1 << 22) / std::max<int64_t>(1, std::ssize(rows_)));
  Dataset rows;
  if (!text_.empty()) rows.add(cache.open(text_, reading));
  Losses lost;
  for (const auto& [name, open_one] : rows_) {
    const std::shared_ptr<const Source> source = open_one(cache, reading);
    source->count_losses(lost);
    rows.add(source);
  }
  if (lost.shortened + lost.without_target > 0) {
    reading.notes.push_back(fmt::format("{}: of {}, data.seq_len shortens {}, and {} {} left without a target", name_,
                                        counted(lost.rows, "row"), with_commas(lost.shortened),
                                        with_commas(lost.without_target), lost.without_target == 1 ? "is" : "are"));
  }
  if (rows.size() == 0) {
    throw InputError("{} holds no sample; one takes a row, or data.seq_len + 1 = {} tokens", name_,
                     reading.seq_len + 1);
  }
  return rows;
}

}  // namespace trainer
