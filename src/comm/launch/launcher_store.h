// Services of a launcher through which rank 0 tells the other ranks where to find it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "comm/control/socket.h"
#include "comm/launch/placement.h"

namespace trainer {

class LauncherStore {
 public:
  virtual ~LauncherStore() = default;

  // Rank 0 calls this again and again, with the same text, until all ranks have arrived.
  virtual void publish(const std::string& text) = 0;
  // Nullopt if rank 0 has not published by the deadline.
  virtual std::optional<std::string> look_up(Deadline deadline) = 0;
};

// The store of torchrun's agent, on a socket that is connected to it.
std::unique_ptr<LauncherStore> open_torch_store(Descriptor socket, Seconds timeout);

// False if the build had no PMIx headers, or this machine has no PMIx library.
bool pmix_is_installed();
std::unique_ptr<LauncherStore> open_pmix();

}  // namespace trainer
