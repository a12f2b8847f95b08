#include "checkpoint/output_folder.h"

#include <sys/stat.h>

#include <cerrno>
#include <thread>

#include "base/process/wait.h"

namespace trainer {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kPartialPrefix = ".partial-";
constexpr const char* kLockName = ".lock";

// Waits a moment: the ranks of a launch that was just killed may not be quite gone.
File lock_output(const fs::path& output) {
  constexpr int kTries = 40;
  std::error_code error;
  fs::create_directories(output, error);
  if (error) throw InputError("output: cannot make the folder {}: {}", output.string(), error.message());
  File lock = File::append_to(output / kLockName);
  for (int tries = 1; !lock.try_lock(); ++tries) {
    if (tries == kTries) throw InputError("output: another job is using {}", output.string());
    std::this_thread::sleep_for(50ms);
  }
  return lock;
}

std::string rescue_folder(const fs::path& output, int number) {
  return fmt::format("{}.rescued-{}", (fs::absolute(output) / "").lexically_normal().parent_path().string(), number);
}

}  // namespace

OutputFolder::OutputFolder(fs::path path, Job& job) : path_(std::move(path)), job_(job) {
  claim();
  // A network file system may take a moment to show a new folder.
  Wait wait(path_.string() + " to appear");
  for (int tries = 0; !fs::exists(path_ / kLockName); ++tries) {
    if (tries == 600) throw InputError("output: this rank cannot see {}; all ranks must share it", path_.string());
    wait.go_on();
    std::this_thread::sleep_for(100ms);
  }
}

void OutputFolder::claim() {
  if (job_.rank() == 0) {
    lock_.emplace(lock_output(path_));
    for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
      if (entry.path().filename().string().starts_with(kPartialPrefix)) fs::remove_all(entry.path());
    }
  }
  job_.barrier();
}

fs::path OutputFolder::partial(int64_t step) const { return path_ / fmt::format("{}{}", kPartialPrefix, step); }

// A disk that merely fails to answer has not lost it.
bool OutputFolder::is_lost() const {
  struct stat held {
  }, found{};
  if (!lock_ || ::fstat(lock_->descriptor(), &held) != 0) return false;
  if (::stat((path_ / kLockName).c_str(), &found) != 0) return errno == ENOENT || errno == ENOTDIR;
  return held.st_dev != found.st_dev || held.st_ino != found.st_ino;
}

void OutputFolder::name_rescued_work() const {
  for (int number = 1; fs::exists(rescue_folder(path_, number)); ++number) {
    note(fmt::format("the run starts from step 0; to go on from the job that lost this folder, set output to {}",
                     rescue_folder(path_, number)));
  }
}

bool OutputFolder::replace_if_lost() {
  std::string fresh;
  if (is_lost()) {
    for (int number = 1; fresh.empty() || fs::exists(fresh); ++number) fresh = rescue_folder(path_, number);
  }
  fresh = job_.all_gather(fresh).front();
  if (fresh.empty()) return is_replaced_;
  path_ = fresh;
  claim();
  return is_replaced_ = true;
}

}  // namespace trainer
