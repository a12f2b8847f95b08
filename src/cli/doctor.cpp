#include "cli/commands.h"
#include "doctor/checks.h"

namespace trainer {

int doctor_command(const DoctorArguments& arguments, Job& job) {
  Diagnosis diagnosis(job, arguments.json);
  std::unique_ptr<Backend> backend;
  return or_fail(job, [&] {
    diagnosis.examine("build", check_build);
    diagnosis.examine("launch", [&] { return check_launch(job); });
    diagnosis.examine("devices", [&] { return check_device(arguments.device, job, backend); });
    // Without a failure, every rank has a device of its own, and all are of one kind.
    const bool can_connect = job.size() > 1 && diagnosis.failures() == 0;
    diagnosis.examine("kernels", [&] { return backend ? check_kernels(*backend) : Findings{}; });
    if (can_connect) {
      diagnosis.examine(
          "collectives", [&] { return check_collectives(*backend, job); }, advice_on_collectives(*backend));
    }
    const int status = diagnosis.conclude();
    job.finish();
    return status;
  });
}

}  // namespace trainer
