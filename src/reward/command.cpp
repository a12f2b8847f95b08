#include "reward/command.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/error.h"
#include "base/text.h"

namespace trainer {
namespace {

// A space, an equals sign or a colon shows that a word is more than a path.
constexpr const char* kNotInPath = " \t\n=:";
constexpr std::string_view kHiddenMark = "(hidden: ";

bool names_script(const std::string& word) {
  constexpr std::string_view kExtensions[] = {".py", ".sh", ".js", ".ts", ".rb", ".pl", ".lua", ".jl", ".jar"};
  return word.find_first_of(kNotInPath) == std::string::npos &&
         std::ranges::count(kExtensions, std::filesystem::path(word).extension().native()) > 0;
}

// Slow, so that a password cannot be found by trying many. Checkpoints store it, so the constants must stay.
std::string slow_hash(const std::string& text) {
  constexpr std::array<unsigned char, 7> kSalt{'t', 'r', 'a', 'i', 'n', 'e', 'r'};
  constexpr int kRounds = 200'000;
  std::array<unsigned char, 8> hash{};
  if (PKCS5_PBKDF2_HMAC(text.data(), static_cast<int>(text.size()), kSalt.data(), kSalt.size(), kRounds, EVP_sha256(),
                        hash.size(), hash.data()) != 1) {
    throw Error("OpenSSL cannot compute PBKDF2");
  }
  return fmt::format("{:02x}", fmt::join(hash, ""));
}

}  // namespace

std::vector<std::string> public_words(const std::vector<std::string>& command) {
  if (command.empty()) return {};
  // People do write a whole command line as the program's name.
  std::vector<std::string> words{command.front().substr(0, command.front().find_first_of(kNotInPath))};
  if (words.front() != command.front()) words.front() += "...";
  std::copy_if(command.begin() + 1, command.end(), std::back_inserter(words), names_script);
  return words;
}

std::vector<std::string> concealed(const std::vector<std::string>& command) {
  std::vector<std::string> words = public_words(command);
  if (words != command) words.push_back(fmt::format("{}{})", kHiddenMark, slow_hash(joined(command, {"\0", 1}))));
  return words;
}

bool is_concealed(const std::vector<std::string>& command) {
  return !command.empty() && command.back().starts_with(kHiddenMark);
}

}  // namespace trainer
