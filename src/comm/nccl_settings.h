// Changes the defaults of NCCL that do not suit a trainer. What the user has chosen stays.
#pragma once

#include "comm/control/socket.h"
#include "comm/launch/placement.h"

namespace trainer {

// The environment, and whatever NCCL would add to it from its configuration files.
Environment nccl_choices(Environment environment);

// Sets variables, so call it before other threads read any.
void prepare_for_nccl(bool job_is_on_loopback);

// NCCL prints its version on standard output even if its log goes elsewhere. While this lives, and if NCCL_DEBUG asks
// for that line, standard output leads to standard error.
class NcclBannerDiverted {
 public:
  NcclBannerDiverted();
  NcclBannerDiverted(const NcclBannerDiverted&) = delete;
  NcclBannerDiverted& operator=(const NcclBannerDiverted&) = delete;
  ~NcclBannerDiverted();

 private:
  Descriptor output_;
};

}  // namespace trainer
