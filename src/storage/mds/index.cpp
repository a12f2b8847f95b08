#include "storage/mds/index.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "storage/mds/checksum.h"

namespace trainer {
namespace {

// Not `Json`, whose objects are searched key by key.
using Node = nlohmann::json;

constexpr int kDeepestNesting = 8;
constexpr int kMostValuesInEntry = 1 << 14;
constexpr size_t kLongestText = 1024;

bool is_control(unsigned char c) { return c < ' ' || c == 0x7f; }

// Takes each entry from the parser as soon as it is whole: as a tree, a large index would take gigabytes.
class IndexParser {
 public:
  explicit IndexParser(const std::string& origin) : origin_(origin) {}

  std::vector<MdsShardEntry> parse(std::string_view text) {
    Node rest;
    try {
      rest = Node::parse(
          text, [this](int depth, Node::parse_event_t event, const Node& node) { return keep(depth, event, node); });
    } catch (const Node::exception& error) {
      throw InputError("{} is not JSON: {}", origin_, plain_reason(error).substr(0, kLongestText));
    }
    if (!rest.contains("shards") || rest["shards"] != Node::array()) {
      throw InputError("{} is not an MDS index: it needs a list of objects named \"shards\"", origin_);
    }
    if (rest["version"] != 2) throw InputError("{}: only version 2 of the MDS format is supported", origin_);
    return std::move(entries_);
  }

 private:
  bool keep(int depth, Node::parse_event_t event, const Node& node) {
    if (depth > kDeepestNesting) refuse(fmt::format("it is nested more than {} deep", kDeepestNesting));
    if (++values_ > kMostValuesInEntry) refuse(fmt::format("it has over {} values", with_commas(kMostValuesInEntry)));
    if (depth == 1 && event == Node::parse_event_t::key) in_shards_ = node == "shards";
    if (!in_shards_ || depth != 2 || event != Node::parse_event_t::object_end) return true;
    entries_.push_back(read_entry(node));
    values_ = 0;
    return false;
  }

  [[noreturn]] void refuse(std::string_view why) const {
    if (!in_shards_) throw InputError("{}: {}", origin_, why);
    throw InputError("{}: shard {}: {}", origin_, entries_.size(), why);
  }

  const Node& member(const Node& object, const char* key) const {
    if (!object.contains(key)) refuse(fmt::format("\"{}\" is missing", key));
    return object[key];
  }

  std::string text(const Node& node, std::string_view what) const {
    const auto* value = node.get_ptr<const std::string*>();
    if (value == nullptr || value->size() > kLongestText || std::ranges::any_of(*value, is_control)) {
      refuse(fmt::format("{} must be a line of text of at most {} bytes", what, with_commas(kLongestText)));
    }
    return *value;
  }

  int64_t number(const Node& node, std::string_view what, int64_t most) const {
    if (!node.is_number_unsigned() || node.get<uint64_t>() > static_cast<uint64_t>(most)) {
      refuse(fmt::format("{} must be a whole number from 0 to {}", what, with_commas(most)));
    }
    return node.get<int64_t>();
  }

  MdsShardEntry read_entry(const Node& node) const {
    if (const std::string format = text(member(node, "format"), "the format"); format != "mds") {
      refuse(fmt::format("its format is \"{}\"; only \"mds\" is supported", format));
    }
    if (member(node, "version") != 2) refuse("only version 2 of the MDS format is supported");
    MdsShardEntry entry{.columns = read_columns(node),
                        .compression = read_compression(member(node, "compression")),
                        .raw = read_file_entry(member(node, "raw_data"))};
    if (entry.is_compressed()) entry.zip = read_file_entry(member(node, "zip_data"));
    // The count and one more offset than there are samples take four bytes each.
    entry.samples = number(member(node, "samples"), "the number of samples in a shard of its size",
                           std::max<int64_t>(entry.raw.bytes / 4 - 2, 0));
    return entry;
  }

  std::shared_ptr<const MdsColumns> read_columns(const Node& node) const {
    const Node& names = member(node, "column_names");
    const Node& encodings = member(node, "column_encodings");
    const Node& sizes = member(node, "column_sizes");
    for (const Node* list : {&names, &encodings, &sizes}) {
      if (!list->is_array() || list->size() != names.size()) {
        refuse("column_names, column_encodings and column_sizes must be lists of one length");
      }
    }
    MdsColumns columns;
    for (size_t i = 0; i < names.size(); ++i) {
      columns.names.push_back(text(names[i], "a column's name"));
      columns.encodings.push_back(text(encodings[i], "a column's encoding"));
      columns.sizes.emplace_back();
      if (!sizes[i].is_null()) columns.sizes.back() = number(sizes[i], "a column's size", kLargestMdsShard);
    }
    if (!entries_.empty() && *entries_.back().columns == columns) return entries_.back().columns;
    return std::make_shared<const MdsColumns>(std::move(columns));
  }

  Compression read_compression(const Node& node) const {
    const std::string name_and_level = node.is_null() ? "" : text(node, "the compression");
    const std::string name = name_and_level.substr(0, name_and_level.find(':'));
    if (name_and_level.empty()) return Compression::kNone;
    if (name == "zstd") return Compression::kZstd;
    if (name == "gz") return Compression::kGzip;
    refuse(fmt::format("it is compressed with \"{}\"; only \"zstd\" and \"gz\" are supported", name));
  }

  MdsFile read_file_entry(const Node& node) const {
    const fs::path name = text(member(node, "basename"), "a file's name");
    // Some servers take a backslash for a slash.
    if (!name.has_filename() || name.is_absolute() || std::count(name.begin(), name.end(), "..") > 0 ||
        name.native().find('\\') != std::string::npos) {
      refuse(fmt::format("\"{}\" is not the name of a file inside the data set's folder", name.string()));
    }
    MdsFile file{.name = name.lexically_normal(),
                 .bytes = number(member(node, "bytes"), "a file's size", kLargestMdsShard)};
    const Node& hashes = member(node, "hashes");
    for (const Checksum::Algorithm& algorithm : Checksum::algorithms()) {
      if (const auto found = hashes.find(std::string(algorithm.name)); found != hashes.end()) {
        file.algorithm = algorithm.name;
        file.digest = lower_case(text(*found, "a hash"));
        break;
      }
    }
    return file;
  }

  const std::string& origin_;
  std::vector<MdsShardEntry> entries_;
  bool in_shards_ = false;
  int values_ = 0;  // since the last entry
};

}  // namespace

std::vector<MdsShardEntry> parse_mds_index(std::string_view text, const std::string& origin) {
  return IndexParser(origin).parse(text);
}

}  // namespace trainer
