// Changes the defaults of NCCL that do not suit a trainer. What the user has chosen stays.
#pragma once

#include "base/files.h"

namespace trainer {

// Sets variables, so call it before other threads read any.
void prepare_for_nccl(bool job_is_on_loopback);

// NCCL prints its version on standard output even if its log goes elsewhere. While this lives, and if NCCL_DEBUG asks
// for that line, standard output leads to standard error.
class NcclBannerDiverted {
 public:
  NcclBannerDiverted();
  ~NcclBannerDiverted();

 private:
  Descriptor output_;
};

}  // namespace trainer
