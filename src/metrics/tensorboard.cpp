#include "metrics/tensorboard.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <chrono>
#include <map>
#include <nlohmann/json.hpp>
#include <protozero/pbf_writer.hpp>

#include "base/error.h"
#include "base/json_tree.h"

namespace trainer {
namespace {

template <class Word>
std::string little_endian(Word word) {
  std::string bytes;
  for (size_t index = 0; index < sizeof word; ++index) bytes += static_cast<char>(word >> (8 * index));
  return bytes;
}

// The numbers that TensorBoard's event.proto and summary.proto give these.
constexpr int kEventWallTime = 1, kEventStep = 2, kEventFileVersion = 3, kEventSummary = 5, kEventSessionLog = 7;
constexpr int kSummaryValue = 1, kValueTag = 1, kValueScalar = 2;
constexpr int kSessionLogStatus = 1, kStatusStart = 1;

// CRC-32C, rotated and offset as TFRecord files want it.
std::string masked_crc(std::string_view bytes) {
  static constexpr auto kRemainders = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1) ^ ((table[byte] & 1) * 0x82f63b78U);
    }
    return table;
  }();
  uint32_t crc = ~0U;
  for (const char byte : bytes) crc = (crc >> 8) ^ kRemainders[(crc ^ static_cast<uint8_t>(byte)) & 0xff];
  return little_endian(std::rotr(~crc, 15) + 0xa282ead8U);
}

// One record of the file: an Event message, with its length and their checksums. `field` holds the `content`.
std::string event_record(int64_t step, int field, const std::string& content) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::string event;
  protozero::pbf_writer writer(event);
  writer.add_double(kEventWallTime, now.count());
  writer.add_int64(kEventStep, step);
  writer.add_bytes(field, content);
  const std::string length = little_endian<uint64_t>(event.size());
  return length + masked_crc(length) + event + masked_crc(event);
}

// A start at step 0 makes a TensorBoard that is already watching forget what it read from earlier files.
std::string preamble() {
  std::string session_log;
  protozero::pbf_writer(session_log).add_enum(kSessionLogStatus, kStatusStart);
  return event_record(0, kEventFileVersion, "brain.Event:2") + event_record(0, kEventSessionLog, session_log);
}

// Appends to an encoded Summary message.
void add_scalar(std::string& summary, const std::string& tag, const Json& value) {
  if (!value.is_number()) return;
  protozero::pbf_writer writer(summary);
  protozero::pbf_writer scalar(writer, kSummaryValue);
  scalar.add_string(kValueTag, tag);
  scalar.add_float(kValueScalar, value.get<float>());
}

bool is_counter(std::string_view key) {
  return key == "updates" || key == "samples" || key == "tokens" || key == "targets" || key == "epoch";
}

std::string step_summary(const Json& record) {
  std::string summary;
  for (const auto& [key, value] : record.items()) {
    const char* group = is_counter(key) ? "progress/" : key.ends_with("_s") || key == "mfu" ? "time/" : "train/";
    if (key != "step") add_scalar(summary, group + key, value);
  }
  if (const auto spans = record.find("spans"); spans != record.end()) {
    for (const auto& [name, seconds] : spans->items()) {
      if (seconds.contains("mean")) add_scalar(summary, "time/" + name, seconds["mean"]);
      if (seconds.contains("max")) add_scalar(summary, "time_slowest_rank/" + name, seconds["max"]);
    }
  }
  return summary;
}

std::string eval_summary(const Json& record) {
  const auto name = record.find("name");
  const bool named = name != record.end() && name->is_string();
  const std::string group = named ? "eval/" + name->get<std::string>() + "/" : "eval/";
  std::string summary;
  for (const auto& [key, value] : record.items()) {
    if (key != "step" && !is_counter(key)) add_scalar(summary, group + key, value);
  }
  return summary;
}

// Empty for a record that has nothing to plot.
std::string encoded(const Json& record) {
  if (!record.contains("event") || !record.contains("step") || !record["step"].is_number()) return "";
  const bool is_step = record["event"] == "step";
  if (!is_step && record["event"] != "eval") return "";
  return event_record(record["step"], kEventSummary, is_step ? step_summary(record) : eval_summary(record));
}

// Each launch writes a file of its own, whose name sorts after the last one's: a TensorBoard that is watching only
// reads onwards, and would miss a file rewritten in place.
constexpr std::string_view kFilePrefix = "events.out.tfevents.";

std::string file_name(int64_t launch) { return fmt::format("{}{:010}.trainer", kFilePrefix, launch); }

// Ours alone, by launch. Other programs may write to the same folder.
std::map<int64_t, fs::path> event_files(const fs::path& folder) {
  std::map<int64_t, fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(kFilePrefix)) continue;
    int64_t launch = 0;
    std::from_chars(name.data() + kFilePrefix.size(), name.data() + name.size(), launch);
    if (name == file_name(launch)) files[launch] = entry.path();
  }
  return files;
}

File start_next_file(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw Error("cannot create {}: {}", folder.string(), error.message());
  const auto earlier = event_files(folder);
  File file = File::create(folder / file_name(earlier.empty() ? 1 : earlier.rbegin()->first + 1));
  // They are not removed: TensorBoard's Python reader never gets past a file that vanishes under it.
  for (const auto& [launch, path] : earlier) fs::resize_file(path, 0);
  return file;
}

}  // namespace

TensorBoardLog::TensorBoardLog(const fs::path& folder, const fs::path& history) : file_(start_next_file(folder)) {
  file_.write(preamble());
  if (!fs::exists(history)) return;
  constexpr size_t kBytesPerWrite = 1 << 20;
  const MappedFile records(history);
  std::string pending;
  for (std::string_view rest = records.bytes(); !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    // A damaged line costs one point of a plot, which is no reason to keep a run from resuming.
    pending += encoded(json_or_null(line));
    if (pending.size() >= kBytesPerWrite) file_.write(std::exchange(pending, {}));
  }
  file_.write(pending);
}

void TensorBoardLog::add(const Json& record) { file_.write(encoded(record)); }

}  // namespace trainer
