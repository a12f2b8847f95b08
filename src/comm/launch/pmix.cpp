// A client of the PMIx server that Open MPI's mpirun and `srun --mpi=pmix` run. The library is loaded only when it is
// needed, so that the program is tied to no MPI. PMIx's convenience macros call into the library and cannot be used.
#include <pmix.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "base/error.h"
#include "base/process/shared_library.h"
#include "base/process/signals.h"
#include "comm/launch/launcher_store.h"

namespace trainer {
namespace {

constexpr pmix_key_t kKey = "trainer.rank0";
constexpr std::chrono::milliseconds kRetryInterval{10};

// Its symbols are global because its plug-ins need them.
const SharedLibrary& library() {
  static const SharedLibrary pmix("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL);
  return pmix;
}

#define PMIX_FUNCTION(name) TRAINER_FUNCTION_OF(library(), name)

void check(pmix_status_t status) {
  if (status == PMIX_SUCCESS) return;
  throw Error("the launcher's PMIx server cannot be used ({}); set MASTER_ADDR and MASTER_PORT to do without it",
              PMIX_FUNCTION(PMIx_Error_string)(status));
}

class Pmix final : public LauncherStore {
 public:
  Pmix() {
    const StopSignalsBlocked blocked;
    check(PMIX_FUNCTION(PMIx_Init)(&self_, nullptr, 0));
  }
  Pmix(const Pmix&) = delete;
  Pmix& operator=(const Pmix&) = delete;
  // mpirun takes a rank that exits without this for a failed one.
  ~Pmix() override { finalize_(nullptr, 0); }

  void publish(const std::string& text) override {
    if (std::exchange(published_, true)) return;
    pmix_value_t value{.type = PMIX_STRING, .data = {}};
    value.data.string = const_cast<char*>(text.c_str());
    check(PMIX_FUNCTION(PMIx_Put)(PMIX_GLOBAL, kKey, &value));
    check(PMIX_FUNCTION(PMIx_Commit)());
  }

  // There is no fence: it would wait for every rank, and could not say which one is missing.
  std::optional<std::string> look_up(Deadline deadline) override {
    pmix_proc_t first = self_;
    first.rank = 0;
    for (; Clock::now() < deadline; std::this_thread::sleep_for(kRetryInterval)) {
      pmix_info_t limit{.key = PMIX_TIMEOUT, .flags = 0, .value = {.type = PMIX_INT, .data = {}}};
      limit.value.data.integer =
          std::max<int>(1, std::chrono::ceil<std::chrono::seconds>(deadline - Clock::now()).count());
      pmix_value_t* value = nullptr;
      const pmix_status_t status = PMIX_FUNCTION(PMIx_Get)(&first, kKey, &limit, 1, &value);
      if (status == PMIX_ERR_NOT_FOUND || status == PMIX_ERR_TIMEOUT) continue;
      check(status);
      std::string text = value->data.string;
      std::free(value->data.string);
      std::free(value);
      return text;
    }
    return std::nullopt;
  }

 private:
  decltype(PMIx_Finalize)* finalize_ = PMIX_FUNCTION(PMIx_Finalize);
  pmix_proc_t self_{};
  bool published_ = false;
};

}  // namespace

bool pmix_is_installed() { return library().is_loaded(); }

std::unique_ptr<LauncherStore> open_pmix() { return std::make_unique<Pmix>(); }

}  // namespace trainer
