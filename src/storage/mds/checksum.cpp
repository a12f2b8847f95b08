#include "storage/mds/checksum.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <new>

#include "base/error.h"

namespace trainer {
namespace {

std::string hexadecimal(XXH32_hash_t hash) { return fmt::format("{:08x}", hash); }
std::string hexadecimal(XXH64_hash_t hash) { return fmt::format("{:016x}", hash); }
std::string hexadecimal(XXH128_hash_t hash) { return hexadecimal(hash.high64) + hexadecimal(hash.low64); }

template <auto Create, auto Free, auto Reset, auto Update, auto Digest, int... Seed>
class XxHash : public Checksum {
 public:
  XxHash() {
    if (!state_) throw std::bad_alloc();
    Reset(state_.get(), Seed...);
  }

  void add(std::string_view bytes) override { Update(state_.get(), bytes.data(), bytes.size()); }
  std::string finish() override { return hexadecimal(Digest(state_.get())); }

 private:
  std::unique_ptr<std::remove_pointer_t<decltype(Create())>, decltype(Free)> state_{Create(), Free};
};

using Xxh32 = XxHash<XXH32_createState, XXH32_freeState, XXH32_reset, XXH32_update, XXH32_digest, 0>;
using Xxh64 = XxHash<XXH64_createState, XXH64_freeState, XXH64_reset, XXH64_update, XXH64_digest, 0>;
using Xxh3 = XxHash<XXH3_createState, XXH3_freeState, XXH3_64bits_reset, XXH3_64bits_update, XXH3_64bits_digest>;
using Xxh128 = XxHash<XXH3_createState, XXH3_freeState, XXH3_128bits_reset, XXH3_128bits_update, XXH3_128bits_digest>;

class OpenSslHash : public Checksum {
 public:
  explicit OpenSslHash(const EVP_MD* method) {
    if (!context_) throw std::bad_alloc();
    if (EVP_DigestInit_ex(context_.get(), method, nullptr) != 1) {
      throw Error("this system's OpenSSL does not allow {}", EVP_MD_name(method));
    }
  }

  void add(std::string_view bytes) override { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }

  std::string finish() override {
    std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
    unsigned size = 0;
    EVP_DigestFinal_ex(context_.get(), digest.data(), &size);
    return fmt::format("{:02x}", fmt::join(std::span(digest).first(size), ""));
  }

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

template <class Hash, auto... Method>
std::unique_ptr<Checksum> make() {
  return std::make_unique<Hash>(Method()...);
}

constexpr Checksum::Algorithm kAlgorithms[] = {{"xxh128", make<Xxh128>},
                                               {"xxh3_128", make<Xxh128>},
                                               {"xxh3_64", make<Xxh3>},
                                               {"xxh64", make<Xxh64>},
                                               {"xxh32", make<Xxh32>},
                                               {"sha1", make<OpenSslHash, EVP_sha1>},
                                               {"sha256", make<OpenSslHash, EVP_sha256>},
                                               {"sha224", make<OpenSslHash, EVP_sha224>},
                                               {"blake2b", make<OpenSslHash, EVP_blake2b512>},
                                               {"sha512", make<OpenSslHash, EVP_sha512>},
                                               {"sha384", make<OpenSslHash, EVP_sha384>},
                                               {"md5", make<OpenSslHash, EVP_md5>},
                                               {"blake2s", make<OpenSslHash, EVP_blake2s256>},
                                               {"sha3_224", make<OpenSslHash, EVP_sha3_224>},
                                               {"sha3_256", make<OpenSslHash, EVP_sha3_256>},
                                               {"sha3_384", make<OpenSslHash, EVP_sha3_384>},
                                               {"sha3_512", make<OpenSslHash, EVP_sha3_512>}};

}  // namespace

std::span<const Checksum::Algorithm> Checksum::algorithms() { return kAlgorithms; }

std::unique_ptr<Checksum> Checksum::start(std::string_view name) {
  const Algorithm* found = std::ranges::find(kAlgorithms, name, &Algorithm::name);
  return found == std::end(kAlgorithms) ? nullptr : found->start();
}

}  // namespace trainer
