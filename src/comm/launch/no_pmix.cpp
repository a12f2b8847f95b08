// Takes the place of pmix.cpp where there are no PMIx headers.
#include "base/error.h"
#include "comm/launch/directory.h"

namespace trainer {

bool pmix_is_installed() { return false; }

std::unique_ptr<Directory> open_pmix() { throw InputError("this build has no PMIx; set MASTER_ADDR and MASTER_PORT"); }

}  // namespace trainer
