// For tests of what reads users' files.
#pragma once

#include <cstdlib>
#include <string>

#include "base/error.h"
#include "base/files.h"

namespace trainer::test {

// A temporary folder that goes with the test.
class Folder {
 public:
  Folder() {
    std::string name = fs::temp_directory_path() / "trainer-test-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) throw Error("cannot make {}", name);
    path_ = name;
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

  fs::path write(const std::string& name, std::string_view bytes) const {
    fs::create_directories((path_ / name).parent_path());
    File::create(path_ / name).write(bytes);
    return path_ / name;
  }

 private:
  fs::path path_;
};

// For each seeded fuzz test. FUZZ_TRIALS asks for a longer run.
inline uint64_t fuzz_trials() {
  const char* given = std::getenv("FUZZ_TRIALS");
  return given != nullptr ? std::stoull(given) : 500;
}

// The message of the InputError that `work` throws; empty if it throws none.
template <class Work>
std::string refusal_of(const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

}  // namespace trainer::test
