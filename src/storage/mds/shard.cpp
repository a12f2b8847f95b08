#include "storage/mds/shard.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "storage/numbers.h"

namespace trainer {
namespace {

constexpr size_t kWordBytes = sizeof(uint32_t);

size_t word_at(std::string_view bytes, size_t index) { return load<uint32_t>(bytes.data() + index * kWordBytes); }

MappedFile map_plain_file(const fs::path& path) {
  std::error_code reported_when_opened;
  const fs::file_status status = fs::status(path, reported_when_opened);
  // Opening a named pipe could wait for ever.
  if (fs::exists(status) && !fs::is_regular_file(status)) throw InputError("{} is not a plain file", path.string());
  return MappedFile(path);
}

}  // namespace

MdsShard::MdsShard(const MdsShardEntry& entry, const fs::path& path, std::string name, std::optional<LockFile> lease)
    : lease_(std::move(lease)),
      file_(map_plain_file(path)),
      name_(std::move(name)),
      columns_(entry.columns),
      header_bytes_((entry.samples + 2) * kWordBytes),
      lengths_bytes_(std::count(columns_->sizes.begin(), columns_->sizes.end(), std::nullopt) * kWordBytes) {
  const std::string_view bytes = file_.bytes();
  if (std::ssize(bytes) != entry.raw.bytes) {
    throw InputError("{} has {}, but the index gives {}", name_, counted(std::ssize(bytes), "byte"),
                     with_commas(entry.raw.bytes));
  }
  if (bytes.size() < header_bytes_ || word_at(bytes, 0) != static_cast<size_t>(entry.samples) ||
      word_at(bytes, entry.samples + 1) != bytes.size()) {
    throw InputError("{} is not an MDS shard of {}, as the index says", name_, counted(entry.samples, "sample"));
  }
}

std::string_view MdsShard::value(int64_t sample, size_t column) const {
  const std::string_view bytes = file_.bytes();
  const size_t begin = word_at(bytes, sample + 1);
  const size_t end = word_at(bytes, sample + 2);
  if (begin < header_bytes_ || begin + lengths_bytes_ > end || end > bytes.size()) {
    throw InputError("its offsets are damaged");
  }
  const std::string_view lengths = bytes.substr(begin, lengths_bytes_);
  std::string_view rest = bytes.substr(begin + lengths_bytes_, end - begin - lengths_bytes_);
  std::string_view result;
  for (size_t i = 0, varying = 0; i < columns_->sizes.size(); ++i) {
    const std::optional<uint32_t>& fixed = columns_->sizes[i];
    const size_t size = fixed ? *fixed : word_at(lengths, varying++);
    if (size > rest.size()) throw InputError("its columns are longer than it is");
    if (i == column) result = rest.substr(0, size);
    rest.remove_prefix(size);
  }
  if (!rest.empty()) throw InputError("its columns are shorter than it is");
  return result;
}

}  // namespace trainer
