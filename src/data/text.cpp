#include "data/text.h"

#include <algorithm>
#include <deque>

#include "base/error.h"
#include "data/jsonl.h"
#include "data/tokenizer.h"

namespace trainer {
namespace {

// Smaller files are opened for each read, because a process may hold only some 65,000 mappings.
constexpr int64_t kMappedFromBytes = 1 << 20;

class TextSource : public Source {
 public:
  TextSource(const std::vector<TextFile>& files, const Reading& reading) : seq_len_(reading.seq_len) {
    if (reading.vocab < kBytesVocab) {
      throw InputError("{}: text needs a vocabulary of at least {}, and the model's is {}", files.front().path.string(),
                       kBytesVocab, reading.vocab);
    }
    Hasher hasher;
    for (const TextFile& file : files) file.is_jsonl ? add_records(file.path, hasher) : add_file(file.path, hasher);
    fingerprint_ = hasher.digest();
  }

  int64_t size() const override { return std::max<int64_t>(starts_.back() - 1, 0) / seq_len_; }

  void append(int64_t index, Batch& batch) const override {
    std::vector<int32_t> ids;
    ids.reserve(seq_len_ + 1);
    int64_t position = index * seq_len_;
    const int64_t end = position + seq_len_ + 1;
    std::string buffer;
    for (auto d = std::ranges::upper_bound(starts_, position) - starts_.begin() - 1; position < end; ++d) {
      const int64_t end_token = starts_[d + 1] - 1;
      const int64_t count = std::min(end, end_token) - position;
      for (const char byte : documents_[d].read(position - starts_[d], count, buffer)) {
        ids.push_back(static_cast<unsigned char>(byte));
      }
      if (end_token < end) ids.push_back(kEndOfBytes);
      position = starts_[d + 1];
    }
    batch.add_row(ids, ids);
  }

  void identify(Hasher& hasher) const override { hasher.add(fingerprint_); }

 private:
  // Either in memory, or `skipped` bytes into a file.
  struct Document {
    const char* bytes = nullptr;
    const fs::path* path = nullptr;
    int64_t skipped = 0;

    std::string_view read(int64_t first, int64_t count, std::string& buffer) const {
      if (path == nullptr) return {bytes + first, static_cast<size_t>(count)};
      buffer.resize(count);
      read_part(*path, skipped + first, buffer);
      return buffer;
    }
  };

  void add(const Document& document, std::string_view text, Hasher& hasher) {
    documents_.push_back(document);
    starts_.push_back(starts_.back() + std::ssize(text) + 1);
    hasher.add_sample_of(text);
  }

  void add_file(const fs::path& path, Hasher& hasher) {
    MappedFile file(path);
    const std::string_view text = without_byte_order_mark(file.bytes(), path.string());
    if (std::ssize(text) < kMappedFromBytes) {
      add({.path = &paths_.emplace_back(path), .skipped = std::ssize(file.bytes()) - std::ssize(text)}, text, hasher);
    } else {
      add({.bytes = text.data()}, text, hasher);
      mapped_.push_back(std::move(file));
    }
  }

  void add_records(const fs::path& path, Hasher& hasher) {
    const JsonlFile file(path);
    for (auto offset = file.first(); offset; offset = file.next(*offset)) {
      JsonlRecord record = file.read(*offset);
      if (!record.text) file.refuse(*offset, "it has no \"text\" string, as the file's first record has");
      const std::string& text = decoded_.emplace_back(std::move(*record.text));
      add({.bytes = text.data()}, text, hasher);
    }
  }

  int64_t seq_len_;
  std::vector<Document> documents_;
  std::vector<int64_t> starts_{0};  // each document's first token, and the end of the stream
  std::vector<MappedFile> mapped_;
  std::deque<fs::path> paths_;
  std::deque<std::string> decoded_;
  std::string fingerprint_;
};

}  // namespace

std::unique_ptr<Source> open_text(const std::vector<TextFile>& files, const Reading& reading) {
  return std::make_unique<TextSource>(files, reading);
}

}  // namespace trainer
