// Ends a job whose device or collective is stuck, which the heartbeats do not show, since another thread sends them.
#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "comm/job.h"
#include "kernels/backend.h"

namespace trainer {

class Watchdog {
 public:
  // Names what this rank is computing, or gives nothing if it may only be waiting. Another thread calls it.
  using Activity = std::function<std::optional<std::string_view>()>;

  Watchdog(Job& job, DeviceKind device, Activity activity = {});

  // An exchange between the ranks, or with the device, computes next to nothing.
  enum class Kind : uint8_t { kStep, kEvaluation, kExchange };

  // Watches one piece of work, such as "step 12", for as long as it lives.
  class [[nodiscard]] Watch {
   public:
    Watch(Watchdog& watchdog, Kind kind, std::string work);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    Watchdog& watchdog_;
  };

 private:
  void patrol(const std::stop_token& stop);
  Seconds deadline() const;

  Job& job_;
  DeviceKind device_;
  Activity activity_;
  std::mutex mutex_;
  std::string work_;  // empty while nothing is watched
  Seconds elapsed_{0};
  Kind kind_ = Kind::kStep;
  std::map<Kind, Seconds> longest_;  // of the pieces that are done
  std::jthread thread_;              // last, so that it ends before what it uses
};

}  // namespace trainer
