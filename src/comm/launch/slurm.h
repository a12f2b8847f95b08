// What Slurm's variables mean, beyond a rank's number.
#pragma once

#include "comm/launch/placement.h"

namespace trainer {

// True in the shell of `salloc` or `srun --pty`. It has the variables of a task, but no other task runs its commands.
bool in_interactive_shell(const Environment& environment);

// True if each task is shown only its own GPUs, and there are other ranks on the host whose GPUs NCCL would need.
bool slurm_hides_peers(const Environment& environment, int ranks_on_host);

inline constexpr const char* kHiddenPeers =
    "Slurm's --gpus-per-task hides the other ranks' GPUs, so NCCL may fail or do without NVLink";
inline constexpr const char* kHiddenPeersRemedy = "ask for the GPUs with --gpus-per-node";

}  // namespace trainer
