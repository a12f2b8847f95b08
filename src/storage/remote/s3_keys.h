// The keys that sign requests to S3. Temporary ones expire within hours, and the environment of a running process
// never changes, so new ones come from the credentials file of Amazon's tools.
#pragma once

#include <filesystem>
#include <mutex>
#include <string>

namespace trainer {

struct S3Keys {
  std::string id;  // empty for anonymous requests
  std::string secret;
  std::string session_token;
};

// For any number of threads.
class S3KeyRing {
 public:
  S3KeyRing(S3Keys keys, std::filesystem::path file, std::string profile)
      : file_(std::move(file)), profile_(std::move(profile)), keys_(std::move(keys)) {}

  S3Keys keys() const;
  // Takes the profile's keys from the file. If it has none, as while it is being written, returns false and keeps
  // the old ones.
  bool reread();
  // For messages.
  std::string source() const;

 private:
  std::filesystem::path file_;
  std::string profile_;
  mutable std::mutex mutex_;
  S3Keys keys_;
};

}  // namespace trainer
