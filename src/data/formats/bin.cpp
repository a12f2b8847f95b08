// The three kinds of .bin files of token ids.
#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>

#include "base/error.h"
#include "data/formats/id_array.h"
#include "data/formats/npy.h"

namespace trainer {
namespace {

// The index has a header; then each sequence's length, each sequence's offset, and each document's first sequence.
void read_megatron_index(const fs::path& path, IdArray& array) {
  constexpr std::string_view kMagic{"MMIDIDX\0\0\1\0\0\0\0\0\0\0", 17};  // with the version, 1
  constexpr size_t kHeaderBytes = kMagic.size() + 1 + 8 + 8;
  constexpr std::string_view kTypesByCode[] = {"", "uint8", "int8", "int16", "int32", "int64", "", "", "uint16"};

  const MappedFile file(path);
  const std::string_view index = file.bytes();
  if (!index.starts_with(kMagic) || index.size() < kHeaderBytes) {
    throw InputError("{}: not the index of a Megatron data set, version 1", path.string());
  }
  const auto code = load<uint8_t>(&index[kMagic.size()]);
  array.type = NumberType::named(code < std::size(kTypesByCode) ? kTypesByCode[code] : "");
  if (array.type == nullptr) throw InputError("{}: its element type, {}, is no integer type", path.string(), code);

  const auto sequences = load<uint64_t>(&index[kMagic.size() + 1]);
  if (sequences > (index.size() - kHeaderBytes) / (4 + 8)) throw InputError("{}: truncated", path.string());
  uint64_t count = 0;
  if (sequences > 0) {
    const char* offsets = &index[kHeaderBytes + 4 * sequences];
    count = load<uint64_t>(offsets + 8 * (sequences - 1)) / array.type->size + load<uint32_t>(offsets - 4);
  }
  array.require_count(count, path.filename().string());
}

// The header is 256 numbers of 32 bits: a magic one, a version, the count of ids, and zeros.
bool read_llmc_header(IdArray& array) {
  constexpr size_t kHeaderBytes = 1024;
  constexpr uint32_t kGpt2Magic = 20240520;
  constexpr uint32_t kLlamaMagic = 20240801;

  const std::string_view header = array.bytes.substr(0, kHeaderBytes);
  const uint32_t magic = header.size() < 4 ? 0 : load<uint32_t>(header.data());
  if (magic != kGpt2Magic && magic != kLlamaMagic) return false;
  if (header.size() < kHeaderBytes) array.refuse("the file ends inside its llm.c header");
  if (const auto version = load<uint32_t>(&header[4]); version != (magic == kGpt2Magic ? 1 : 7)) {
    array.refuse(fmt::format("it is an llm.c file of the unknown version {}", version));
  }
  array.type = NumberType::named(magic == kGpt2Magic ? "uint16" : "uint32");
  array.bytes.remove_prefix(kHeaderBytes);
  array.require_count(load<uint32_t>(&header[8]), "its header");
  return true;
}

// Read as 16-bit ids, wider ones would pass every check: each is its low half, and then a very small id or three. Where
// all ids are that small, only high halves that are always zero tell.
bool looks_wider_than_16_bits(std::string_view bytes) {
  constexpr size_t kFewestBytes = 64;
  constexpr uint32_t kLargestVocabulary = 1 << 19;
  uint32_t largest = 0, largest_low_half = 0;
  for (size_t at = 0; at + 4 <= bytes.size(); at += 4) {
    largest = std::max(largest, load<uint32_t>(&bytes[at]));
    largest_low_half = std::max<uint32_t>(largest_low_half, load<uint16_t>(&bytes[at]));
  }
  if (bytes.size() < kFewestBytes || largest == 0 || largest >= kLargestVocabulary) return false;
  return largest == largest_low_half || largest_low_half >= kLargestVocabulary >> 16;
}

// The two bytes of a 16-bit id are spread in different ways. If they are spread alike, each byte is an id, or a letter.
bool looks_like_8_bits(std::string_view bytes) {
  constexpr int kFewestIds = 512;
  constexpr int kMostValues = 200;  // with nearly all, both bytes may just be random
  std::array<int, 256> low{}, high{};
  int ids = 0;
  for (size_t at = 0; at + 2 <= bytes.size(); at += 2) {
    if (load<uint16_t>(&bytes[at]) == 0) continue;  // padding
    ++low[static_cast<uint8_t>(bytes[at])];
    ++high[static_cast<uint8_t>(bytes[at + 1])];
    ++ids;
  }
  int values = 0, difference = 0;
  for (size_t byte = 0; byte < low.size(); ++byte) {
    values += low[byte] > 0 ? 1 : 0;
    difference += std::abs(low[byte] - high[byte]);
  }
  return ids >= kFewestIds && values > 1 && values <= kMostValues && difference < ids / 4;
}

}  // namespace

fs::path sibling_with(const fs::path& path, std::string extension) {
  fs::path sibling = path;
  if (fs::exists(sibling.replace_extension(extension))) return sibling;
  std::ranges::transform(extension, extension.begin(), [](char letter) { return std::toupper(letter); });
  return fs::exists(sibling.replace_extension(extension)) ? sibling : fs::path();
}

std::unique_ptr<TokenSource> open_bin(const fs::path& path, const ReadContext& context) {
  IdArray array(path);
  if (array.bytes.starts_with(NpyHeader::kMagic)) return open_npy(path, context);
  if (const fs::path index = sibling_with(path, ".idx"); !index.empty()) {
    read_megatron_index(index, array);
  } else if (!read_llmc_header(array)) {
    array.type = NumberType::named("uint16");
    if (array.bytes.size() % 2 != 0)
      array.refuse("truncated: without a header it must hold 16-bit ids, and its size is odd");
    const std::string_view start = array.bytes.substr(0, 1 << 16);
    if (const bool wider = looks_wider_than_16_bits(start); wider || looks_like_8_bits(start)) {
      array.refuse(
          fmt::format("without a header or an .idx it must hold 16-bit ids, and these look {}; save them as .npy",
                      wider ? "wider" : "narrower"));
    }
  }
  return open_ids(std::move(array), context);
}

}  // namespace trainer
