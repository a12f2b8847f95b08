// The topics of `trainer doctor`. Each gives one rank's findings.
#pragma once

#include <map>
#include <memory>

#include "doctor/diagnosis.h"
#include "kernels/backend.h"

namespace trainer {

struct Group;

Findings check_build();

// The launcher, and this rank's host and cores.
Findings check_launch(const Job& job);

struct Binding {
  std::vector<int> cores;
  int cores_of_host = 0;
  int share = 0;  // of the cores, given the other ranks and any quota
  int threads = 0;
  int ranks_on_host = 1;
  std::string launcher = {};
};
Finding check_binding(const Binding& binding);

// Opens what a run with that value of `device` would. After a failure, `backend` is null. Collective.
Findings check_device(const std::string& device, Job& job, std::unique_ptr<Backend>& backend);

// A GPU's results beside the CPU's, in each precision; or a CPU's on several threads beside those on one.
Findings check_kernels(Backend& backend);

// Their results and their bandwidth, over all ranks. Ends the job if one throws. Collective.
Findings check_collectives(Backend& backend, Job& job);
std::string advice_on_collectives(const Backend& backend);
// How many elements each collective gets wrong on this rank, by its name. Collective.
std::map<std::string, int64_t> wrong_elements(Backend& backend, const Group& group);

}  // namespace trainer
