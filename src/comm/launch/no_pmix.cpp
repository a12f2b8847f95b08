// Takes the place of pmix.cpp where there are no PMIx headers.
#include "base/error.h"
#include "comm/launch/launcher_store.h"

namespace trainer {

bool pmix_is_installed() { return false; }

std::unique_ptr<LauncherStore> open_pmix() {
  throw InputError("this build has no PMIx; set MASTER_ADDR and MASTER_PORT");
}

}  // namespace trainer
