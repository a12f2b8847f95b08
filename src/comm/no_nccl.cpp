// Takes the place of nccl.cpp where there is no NCCL.
#include "base/error.h"
#include "comm/transports.h"

namespace trainer {

Transport connect_nccl(Channel& /*channel*/, const Grouping& /*grouping*/, Backend& /*backend*/) {
  throw InputError("several ranks on GPUs need NCCL, which this build lacks; install it (libnccl-dev) and build again");
}

}  // namespace trainer
