// Takes the place of gloo.cpp where there is no Gloo.
#include "base/error.h"
#include "comm/transports.h"

namespace trainer {

Transport connect_gloo(Channel& /*channel*/, const Grouping& /*grouping*/) {
  throw InputError(
      "ranks on the CPUs of several machines need Gloo, which this build lacks; install it (libgloo-dev) and build "
      "again");
}

}  // namespace trainer
