// Lets the Python tests drive the storage library. Each line of input is a command with tabs between its words, and is
// answered by a line of JSON: {"result": ...}, or {"error": ..., "status": ...}.
#include <fmt/format.h>

#include <future>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "storage/compression.h"
#include "storage/mds/reader.h"
#include "storage/mds/writer.h"

namespace trainer {
namespace {

using Words = std::vector<std::string>;

std::vector<int64_t> numbers(std::span<const std::string> words) {
  std::vector<int64_t> result;
  for (const std::string& word : words) result.push_back(std::stoll(word));
  return result;
}

Json describe(const MdsReader& reader) {
  const std::span<const int64_t> starts = reader.shard_starts();
  std::vector<int64_t> bytes;
  for (int64_t shard = 0; shard + 1 < std::ssize(starts); ++shard) bytes.push_back(reader.shard_bytes(shard));
  Hasher hasher;
  reader.identify(hasher);
  return {{"size", reader.size()},
          {"starts", std::vector(starts.begin(), starts.end())},
          {"bytes", bytes},
          {"uses_cache", reader.uses_cache()},
          {"columns", reader.column_names()},
          {"identity", hasher.digest()}};
}

Json integers(const MdsReader& reader, const std::string& column, int64_t index) {
  const MdsSample sample = reader.read(index);
  return at_place(sample.place(), [&] {
    const std::optional<MdsValue> value = sample.column(column);
    return value ? Json(value->integers()) : Json();
  });
}

Json integers_by_threads(const MdsReader& reader, const std::string& column, const std::vector<int64_t>& indices,
                         size_t threads) {
  std::vector<Json> rows(indices.size());
  const auto read_share = [&](size_t first) {
    for (size_t i = first; i < indices.size(); i += threads) rows[i] = integers(reader, column, indices[i]);
  };
  std::vector<std::future<void>> shares;
  shares.reserve(threads);
  for (size_t first = 0; first < threads; ++first) shares.push_back(std::async(std::launch::async, read_share, first));
  for (std::future<void>& share : shares) share.get();
  return rows;
}

Json expand(const fs::path& from, const fs::path& to, size_t block_bytes) {
  Decompressor decompressor(from);
  File file = File::create(to);
  std::string block(block_bytes, '\0');
  while (const size_t count = decompressor.read(block)) file.write({block.data(), count});
  return {{"compressed", decompressor.is_compressed()}, {"file_bytes", decompressor.file_bytes_read()}};
}

void write(const fs::path& folder, const Json& job) {
  MdsWriter writer(folder, job["columns"].get<Words>(), job["size_limit"].get<int64_t>());
  for (const auto& sample : job["samples"].get<std::vector<std::vector<std::vector<int32_t>>>>()) {
    writer.write(std::vector<std::span<const int32_t>>(sample.begin(), sample.end()));
  }
  if (job["finish"].get<bool>()) writer.finish();
}

class Probe {
 public:
  Json run(const Words& words) {
    const std::string& command = words.at(0);
    if (command == "is_at") return MdsReader::is_at(words.at(1));
    if (command == "expand") return expand(words.at(1), words.at(2), std::stoull(words.at(3)));
    if (command == "write") {
      write(words.at(1), Json::parse(words.at(2)));
    } else if (command == "open") {
      const CacheOptions cache{words.at(3), std::stoll(words.at(4)),
                               std::chrono::milliseconds(std::stoll(words.at(5)))};
      return describe(
          *readers_.insert_or_assign(words.at(1), std::make_unique<MdsReader>(words.at(2), cache)).first->second);
    } else if (command == "close") {
      readers_.erase(words.at(1));
    } else if (command == "join") {
      return started_.get();
    } else if (command == "held") {
      return held_.at(0).integers();
    } else {
      return run_on(*readers_.at(words.at(1)), command, std::span(words).subspan(2));
    }
    return nullptr;
  }

 private:
  Json run_on(const MdsReader& reader, const std::string& command, std::span<const std::string> words) {
    if (command == "read")
      return integers_by_threads(reader, words[0], numbers(words.subspan(2)), std::stoul(words[1]));
    if (command == "prefetch") {
      reader.prefetch(numbers(words));
    } else if (command == "start") {
      started_ = std::async(std::launch::async, integers, std::cref(reader), words[0], std::stoll(words[1]));
    } else if (command == "cancel") {
      reader.cancel();
    } else if (command == "hold") {
      held_.push_back(reader.read(std::stoll(words[1])).column(words[0]).value());
      return {held_.back().encoding, std::vector<uint8_t>(held_.back().bytes.begin(), held_.back().bytes.end())};
    } else {
      throw Error("no command {}", command);
    }
    return nullptr;
  }

  std::map<std::string, std::unique_ptr<MdsReader>> readers_;
  std::vector<MdsValue> held_;
  std::future<Json> started_;
};

}  // namespace
}  // namespace trainer

// An exception that is no Error is a fault in the library, and is left to end the probe.
int main() {  // NOLINT(bugprone-exception-escape)
  using namespace trainer;
  Probe probe;
  for (std::string line; std::getline(std::cin, line);) {
    Json answer;
    try {
      answer = {{"result", probe.run(split(line, '\t'))}};
    } catch (const Error& error) {
      answer = {{"error", error.what()}, {"status", exit_status(error)}};
    }
    std::cout << to_text(answer) << '\n' << std::flush;
  }
}
