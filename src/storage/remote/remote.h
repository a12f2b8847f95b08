// Turns an http://, https:// or s3:// location, and the environment, into requests. Sends nothing.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "storage/remote/s3_keys.h"

namespace trainer {

struct S3Access {
  std::string region;
  std::shared_ptr<S3KeyRing> key_ring;  // shared by all requests to a folder
};

struct Request {
  std::string url;
  std::string name;       // for messages
  std::string ca_bundle;  // empty for the system's
  std::optional<S3Access> s3;
};

class RemoteFolder {
 public:
  // A location that ends in `/entry_file` stands for that file's folder.
  RemoteFolder(const std::string& location, std::string_view entry_file);

  Request request(std::string_view file) const;

 private:
  void locate_in_s3(std::string_view bucket_and_prefix);

  Request folder_;     // its URL and name end in a slash
  std::string query_;  // with its question mark; goes with every request, as it may grant access
};

}  // namespace trainer
