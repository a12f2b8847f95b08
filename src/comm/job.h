// The ranks of one launch, as one of them sees them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "comm/launch/placement.h"

namespace trainer {

class Backend;
class Channel;
class FailureHandler;

// From construction until `finish`, a background thread watches the other ranks. If one dies or stays silent for the
// placement's timeout, it is named and this process exits with status 1, whatever its other threads are doing.
//
// Collective members must be called by all ranks in the same order, and by one thread at a time.
class Job {
 public:
  // Meets the other ranks, or else ends the process as `fail` does, also if a stop signal comes while it waits.
  // A job of one rank has no socket and no thread. From here on the process ignores SIGPIPE and SIGXFSZ.
  explicit Job(const Placement& placement);
  ~Job();

  int rank() const { return placement_.rank; }
  int size() const { return placement_.world_size; }
  int local_rank() const { return placement_.local_rank; }
  int local_size() const { return placement_.local_size; }
  const std::string& launcher() const { return placement_.launcher; }
  // For computing: OMP_NUM_THREADS if it is set, and else this rank's share of the cores.
  int threads() const { return threads_; }
  int share_of_cores() const { return share_of_cores_; }
  Seconds timeout() const { return placement_.timeout; }

  // Collective. Returns every rank's bytes, by rank, and waits for as long as the others are alive.
  std::vector<std::string> all_gather(const std::string& mine);
  // The same, but only rank 0 gets them, so that the traffic does not grow with the square of the ranks.
  std::vector<std::string> gather(const std::string& mine);
  // Collective. Returns once every rank has called it.
  void barrier() { all_gather(""); }

  // Connects the ranks of each group. Collective. Throws InputError if this build lacks the library for the back end.
  // The result must be destroyed before the job, the back end and any tensor that it is still working on.
  std::unique_ptr<Communicator> communicator(Backend& backend, const Grouping& grouping);

  // The action runs at most once, on any thread, just before a failure ends the process, and has two seconds.
  // An empty function clears it.
  void on_failure(std::function<void()> action);

  // Ends the whole job, from any thread. One message is printed, and all ranks exit with the status that goes with it.
  // If several compete, a lost rank comes first and then the message of the lowest rank.
  [[noreturn]] void fail(int status, const std::string& message);

  // Collective: the orderly end, after which ranks may exit and no communicator may be used.
  void finish();

 private:
  Channel& channel();

  Placement placement_;
  int share_of_cores_ = 1;
  int threads_ = 1;
  std::unique_ptr<FailureHandler> failure_handler_;
  std::unique_ptr<Channel> channel_;  // null for a single rank
  std::vector<std::function<void()>> disconnects_;
  bool finished_ = false;
};

// Runs this program `count` times with the arguments `argv`, as the ranks of one job on loopback, and returns the
// job's exit status: that of the ranks, or 1 if a signal killed one.
//
// The stop signals are passed on to the ranks, also those that are pending on entry. The ranks start with
// these signals blocked, and must unblock them once they have handlers. Call this before any thread is started.
int spawn_ranks(int count, char** argv);

}  // namespace trainer
