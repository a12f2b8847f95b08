#include "storage/remote/s3_keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "base/text.h"

namespace trainer {

S3Keys S3KeyRing::keys() const {
  const std::scoped_lock lock(mutex_);
  return keys_;
}

bool S3KeyRing::reread() {
  std::error_code missing;
  if (!std::filesystem::is_regular_file(file_, missing)) return false;
  std::map<std::string, std::string> values;
  std::ifstream file(file_);
  bool in_profile = false;
  for (std::string whole; std::getline(file, whole);) {
    const std::string_view line = trimmed(whole);
    if (line.starts_with('[')) {
      in_profile = trimmed(line.substr(1, line.find(']') - 1)) == profile_;
    } else if (const size_t equals = line.find('='); in_profile && equals != std::string_view::npos) {
      values[lower_case(trimmed(line.substr(0, equals)))] = trimmed(line.substr(equals + 1));
    }
  }
  S3Keys keys{values["aws_access_key_id"], values["aws_secret_access_key"], values["aws_session_token"]};
  // These two go into headers.
  const bool is_plain = std::ranges::all_of(keys.id + keys.session_token, [](char c) { return c > ' ' && c <= '~'; });
  if (keys.id.empty() || keys.secret.empty() || !is_plain) return false;
  const std::scoped_lock lock(mutex_);
  keys_ = std::move(keys);
  return true;
}

std::string S3KeyRing::source() const { return fmt::format("the profile [{}] of {}", profile_, file_.string()); }

}  // namespace trainer
