#include "storage/remote/remote.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "base/url.h"

namespace trainer {
namespace {

constexpr std::string_view kAfterScheme = "://";

bool is_lower_or_digit(char c) { return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9'); }
bool is_alphanumeric(char c) { return is_lower_or_digit(c) || (c >= 'A' && c <= 'Z'); }
bool is_unreserved(char c) { return is_alphanumeric(c) || c == '-' || c == '.' || c == '_' || c == '~'; }
bool is_visible(char c) { return c > ' ' && c <= '~'; }

// Keeps what `is_plain` accepts, and slashes.
std::string percent_encoded(std::string_view text, bool (*is_plain)(char) = is_unreserved) {
  std::string encoded;
  for (const char c : text) {
    encoded += is_plain(c) || c == '/' ? std::string(1, c) : fmt::format("%{:02X}", static_cast<unsigned char>(c));
  }
  return encoded;
}

std::string scheme_of(std::string_view url) { return lower_case(url.substr(0, url.find(kAfterScheme))); }
bool is_http(std::string_view url) { return is_url(url) && (scheme_of(url) == "http" || scheme_of(url) == "https"); }

std::string as_folder(std::string_view path, std::string_view entry_file = {}) {
  if (path.ends_with(fmt::format("/{}", entry_file))) path.remove_suffix(entry_file.size());
  return fmt::format("{}{}", path, path.ends_with('/') ? "" : "/");
}

// The first of the variables that is set and not empty. Its value is never shown, as it may be a secret.
std::string variable(std::initializer_list<const char*> names, bool (*is_allowed)(char) = nullptr) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value == nullptr || *value == '\0') continue;
    if (is_allowed != nullptr && !std::ranges::all_of(std::string_view(value), is_allowed)) {
      throw InputError("{} holds a character that cannot be part of it, such as a space or a line break", name);
    }
    return value;
  }
  return "";
}

std::shared_ptr<S3KeyRing> s3_key_ring() {
  const S3Keys keys{.id = variable({"AWS_ACCESS_KEY_ID"}, is_visible),
                    .secret = variable({"AWS_SECRET_ACCESS_KEY"}),
                    .session_token = variable({"AWS_SESSION_TOKEN"}, is_visible)};
  if (keys.id.empty() != keys.secret.empty()) {
    throw InputError("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither for a public bucket");
  }
  const std::string file = variable({"AWS_SHARED_CREDENTIALS_FILE"});
  const std::string profile = variable({"AWS_PROFILE"}, is_visible);
  auto ring = std::make_shared<S3KeyRing>(keys, file.empty() ? variable({"HOME"}) + "/.aws/credentials" : file,
                                          profile.empty() ? "default" : profile);
  // A file that nobody has named may hold stale keys, with which even a public bucket would refuse.
  if (keys.id.empty() && !(file.empty() && profile.empty()) && !ring->reread()) {
    throw InputError(
        "{} has no usable aws_access_key_id and aws_secret_access_key; for a public bucket, unset "
        "AWS_PROFILE and AWS_SHARED_CREDENTIALS_FILE",
        ring->source());
  }
  return ring;
}

std::string bucket_url(std::string_view bucket, const std::string& region) {
  const std::string endpoint = variable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"}, is_visible);
  if (!endpoint.empty()) {
    if (!is_http(endpoint) || endpoint.find_first_of("?#@") != std::string::npos) {
      throw InputError(
          "the S3 endpoint (AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL or S3_ENDPOINT_URL) must begin with http:// or "
          "https://, and have no user or query");
    }
    return fmt::format("{}{}", as_folder(endpoint), bucket);
  }
  const std::string host = fmt::format("s3.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "");
  // Amazon's certificates cover a bucket in the host's name only if it is a single label.
  const bool is_label = std::ranges::all_of(bucket, [](char c) { return is_lower_or_digit(c) || c == '-'; });
  return is_label ? fmt::format("https://{}.{}", bucket, host) : fmt::format("https://{}/{}", host, bucket);
}

}  // namespace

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
  const bool is_plain = std::ranges::all_of(keys.id + keys.session_token, is_visible);
  if (keys.id.empty() || keys.secret.empty() || !is_plain) return false;
  const std::scoped_lock lock(mutex_);
  keys_ = std::move(keys);
  return true;
}

std::string S3KeyRing::source() const { return fmt::format("the profile [{}] of {}", profile_, file_.string()); }

RemoteFolder::RemoteFolder(const std::string& location, std::string_view entry_file) {
  folder_.name = as_folder(without_secrets(location), entry_file);
  const std::string scheme = scheme_of(location);
  const std::string_view rest = std::string_view(location).substr(scheme.size() + kAfterScheme.size());
  if (scheme == "s3") {
    locate_in_s3(as_folder(rest, entry_file));
  } else if (is_http(location)) {
    const std::string url = scheme + "://" + percent_encoded(rest.substr(0, rest.find('#')), is_visible);
    const size_t query = std::min(url.find('?'), url.size());
    folder_.url = as_folder(url.substr(0, query), entry_file);
    query_ = url.substr(query);
  } else {
    throw InputError("{}: {}:// is not supported; use https://, http://, s3:// or a folder", folder_.name, scheme);
  }
  if (folder_.ca_bundle.empty()) folder_.ca_bundle = variable({"SSL_CERT_FILE", "CURL_CA_BUNDLE"});
}

void RemoteFolder::locate_in_s3(std::string_view bucket_and_prefix) {
  const std::string_view bucket = bucket_and_prefix.substr(0, bucket_and_prefix.find('/'));
  if (bucket.empty() || !is_alphanumeric(bucket.front()) || !std::ranges::all_of(bucket, is_unreserved)) {
    throw InputError("{}: write s3://BUCKET/FOLDER, and put any keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
                     folder_.name);
  }
  const std::string region = variable({"AWS_REGION", "AWS_DEFAULT_REGION"}, is_unreserved);
  folder_.s3 = S3Access{region.empty() ? "us-east-1" : region, s3_key_ring()};
  folder_.url = bucket_url(bucket, folder_.s3->region) + percent_encoded(bucket_and_prefix.substr(bucket.size()));
  folder_.ca_bundle = variable({"AWS_CA_BUNDLE"});
}

Request RemoteFolder::request(std::string_view file) const {
  Request request = folder_;
  request.url += percent_encoded(file) + query_;
  request.name += file;
  return request;
}

}  // namespace trainer
