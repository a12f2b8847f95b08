#include "cli/commands.h"
#include "doctor/checks.h"

namespace trainer {

int doctor_command(const DoctorArguments& arguments, Job& job) {
  Diagnosis diagnosis(job, arguments.json);
  diagnosis.add("build", check_build());
  diagnosis.add("launch", check_launch(job));
  const OpenedDevice device = check_device(arguments.device, job);
  diagnosis.add("devices", device.findings);
  return or_fail(job, [&] {
    // Without a failure, every rank has a device, and all are of one kind.
    const bool can_connect = job.size() > 1 && diagnosis.failures() == 0;
    diagnosis.add("kernels", device.backend ? check_kernels(*device.backend) : Findings{});
    if (can_connect) diagnosis.add("collectives", check_collectives(*device.backend, job));
    const int status = diagnosis.conclude();
    job.finish();
    return status;
  });
}

}  // namespace trainer
