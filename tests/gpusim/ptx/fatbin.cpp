#include "ptx/fatbin.h"

#include <zstd.h>

#include <cstring>

#include "core/diagnostics.h"

namespace gpusim {
namespace {

constexpr uint32_t kWrapperMagic = 0x466243b1, kContainerMagic = 0xba55ed50;
constexpr uint16_t kPtxKind = 1;
constexpr uint64_t kLz4Flag = 0x2000, kZstdFlag = 0x8000;

struct Wrapper {
  uint32_t magic, version;
  const char* container;
};

struct ContainerHeader {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t entry_bytes;
};

struct EntryHeader {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t payload_bytes;
  uint32_t compressed_bytes, unused_1[2], architecture;
  uint64_t unused_2, flags, unused_3, uncompressed_bytes;
};

template <class Header>
Header read_header(const void* at) {
  Header header;
  std::memcpy(&header, at, sizeof header);
  return header;
}

std::string payload_of(const char* entry) {
  const auto header = read_header<EntryHeader>(entry);
  const char* payload = entry + header.header_bytes;
  if (header.flags & kLz4Flag) unsupported("PTX compressed with LZ4; build without --compress-mode=speed");
  if (!(header.flags & kZstdFlag)) return {payload, strnlen(payload, header.payload_bytes)};
  std::string text(header.uncompressed_bytes, '\0');
  if (ZSTD_isError(ZSTD_decompress(text.data(), text.size(), payload, header.compressed_bytes))) {
    unsupported("PTX that zstd cannot decompress");
  }
  text.resize(std::strlen(text.c_str()));
  return text;
}

// PTX for a target such as sm_90a runs on that architecture and no later one.
bool is_specific(const char* entry) {
  return payload_of(entry).find(concat(".target sm_", read_header<EntryHeader>(entry).architecture, "a")) !=
         std::string::npos;
}

}  // namespace

std::optional<PtxImage> extract_ptx(const void* fatbin_wrapper, int architecture) {
  const auto wrapper = read_header<Wrapper>(fatbin_wrapper);
  if (wrapper.magic != kWrapperMagic || wrapper.version != 1) unsupported("separately compiled device code");
  const auto container = read_header<ContainerHeader>(wrapper.container);
  if (container.magic != kContainerMagic) unsupported("this fatbin format");
  const char* best = nullptr;
  int best_architecture = 0;
  bool machine_code_fits = false;
  const char* const first = wrapper.container + container.header_bytes;
  for (const char* entry = first; entry < first + container.entry_bytes;) {
    const auto header = read_header<EntryHeader>(entry);
    const auto target = static_cast<int>(header.architecture);
    if (header.kind != kPtxKind) {
      machine_code_fits |= target / 10 == architecture / 10 && target <= architecture;
    } else if (target <= architecture && target > best_architecture &&
               (target == architecture || !is_specific(entry))) {
      best = entry;
      best_architecture = target;
    }
    entry += header.header_bytes + header.payload_bytes;
  }
  if (best) return PtxImage{payload_of(best), best_architecture};
  if (machine_code_fits) unsupported("machine code without PTX for sm_", architecture);
  return std::nullopt;
}

}  // namespace gpusim
