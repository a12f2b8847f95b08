#include "comm/launch/placement.h"

#include "base/error.h"
#include "tests/support/catch.h"

namespace trainer {
namespace {

const Environment kScript{
    {"RANK", "1"}, {"WORLD_SIZE", "2"}, {"LOCAL_RANK", "0"}, {"MASTER_ADDR", "boss"}, {"MASTER_PORT", "29500"}};
const Environment kOpenMpi{{"OMPI_COMM_WORLD_RANK", "3"},
                           {"OMPI_COMM_WORLD_SIZE", "4"},
                           {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                           {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}};
const Environment kMpich{{"PMI_RANK", "1"}, {"PMI_SIZE", "3"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "3"}};
const Environment kBatchScript{
    {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, {"SLURM_LOCALID", "0"}, {"SLURM_JOB_ID", "4711"}};
const Environment kMaster{{"MASTER_ADDR", "boss"}, {"MASTER_PORT", "29500"}};

Environment with(const Environment& base, Environment changes) {
  changes.insert(base.begin(), base.end());
  return changes;
}

const Environment kSrun = with(kBatchScript, {{"SLURM_PROCID", "5"},
                                              {"SLURM_LOCALID", "1"},
                                              {"SLURM_STEP_NUM_TASKS", "6"},
                                              {"SLURM_STEP_ID", "0"},
                                              {"SLURM_STEP_NUM_NODES", "3"},
                                              {"SLURM_STEP_NODELIST", "gpu[08-10]"}});

std::string summary(const Environment& environment) {
  const Placement found = find_placement(environment).value();
  return fmt::format("{} {}/{} {}/{}", found.launcher, found.rank, found.world_size, found.local_rank,
                     found.local_size);
}

MeetingPoint meeting(const Environment& environment) { return find_placement(environment).value().meeting; }

TEST_CASE("a shell or a batch script is no launcher") {
  CHECK_FALSE(find_placement({}));
  CHECK_FALSE(find_placement(kMaster));
  CHECK_FALSE(find_placement(kBatchScript));
  CHECK_FALSE(find_placement({{"RANK", ""}, {"WORLD_SIZE", "1"}}));
}

TEST_CASE("an interactive shell of Slurm is no launcher, but what is started from it may be") {
  const Environment first_task = with(kSrun, {{"SLURM_PROCID", "0"}, {"SLURM_LOCALID", "0"}});
  const Environment shell = with(first_task, {{"SLURM_PTY_PORT", "40405"}});
  CHECK_FALSE(find_placement(shell));
  CHECK_FALSE(find_placement(with(shell, {{"PMI_RANK", "0"}, {"PMI_SIZE", "6"}})));
  CHECK_FALSE(find_placement(with(first_task, {{"SLURM_STEP_ID", "4294967290"}})));
  CHECK(summary(with(shell, kScript)) == "environment 1/2 0/0");
  CHECK(summary(with(shell, kSrun)) == "srun 5/6 1/0");
}

TEST_CASE("GPUs that Slurm binds to tasks are hidden from their peers") {
  const Environment bound = with(kSrun, GENERATE(Environment{{"SLURM_GPUS_PER_TASK", "1"}},
                                                 Environment{{"SLURM_TRES_PER_TASK", "cpu=8,gres/gpu=1"}}));
  CHECK(slurm_hides_peers(bound, 2));
  CHECK_FALSE(slurm_hides_peers(bound, 1));
  CHECK_FALSE(slurm_hides_peers(with(bound, {{"SLURM_GPU_BIND", "none"}}), 2));
  CHECK_FALSE(slurm_hides_peers(with(bound, {{"SLURM_TRES_BIND", "gres/gpu:none"}}), 2));
  CHECK_FALSE(slurm_hides_peers(with(bound, kScript), 2));
  CHECK_FALSE(slurm_hides_peers(with(kSrun, {{"SLURM_TRES_PER_TASK", "cpu=8"}}), 2));
}

TEST_CASE("all values come from the innermost launcher") {
  CHECK(summary(kSrun) == "srun 5/6 1/0");
  CHECK(summary(with(kSrun, {{"WORLD_SIZE", "48"}})) == "srun 5/6 1/0");
  CHECK(summary(with(kSrun, {{"PMI_RANK", "5"}, {"PMI_SIZE", "6"}})) == "srun 5/6 1/0");
  CHECK(summary(with(kSrun, kMpich)) == "mpirun 1/3 1/3");
  CHECK(summary(with(kSrun, with(kOpenMpi, kMaster))) == "mpirun 3/4 1/2");
  CHECK(summary(with(kSrun, with(kOpenMpi, kScript))) == "environment 1/2 0/0");
  CHECK(summary(with(kScript, {{"TORCHELASTIC_RUN_ID", "none"}, {"LOCAL_WORLD_SIZE", "1"}})) == "torchrun 1/2 0/1");
  CHECK(summary(with(kScript, spawned_variables(2, 3, {.port = 5, .job = "x"}))) == "--nproc 2/3 2/3");
}

TEST_CASE("one rank needs no meeting point") {
  CHECK(summary({{"RANK", "0"}, {"WORLD_SIZE", "1"}}) == "environment 0/1 0/1");
  CHECK(summary({{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}}) == "mpirun 0/1 0/1");
}

TEST_CASE("rank 0 serves MASTER_PORT unless torchrun's agent does") {
  CHECK(meeting(with(kScript, {{"TORCHELASTIC_USE_AGENT_STORE", "True"}})).store == LauncherStoreKind::kTorchStore);
  CHECK(meeting(with(kScript, {{"TORCHELASTIC_USE_AGENT_STORE", "False"}})).store == LauncherStoreKind::kNone);
}

TEST_CASE("MASTER_ADDR and MASTER_PORT win wherever they are set") {
  const Environment launcher = GENERATE(kOpenMpi, kMpich, kSrun);
  const MeetingPoint point = meeting(with(with(launcher, kMaster), {{"PMIX_NAMESPACE", "17"}}));
  CHECK(point.host == "boss");
  CHECK(point.port == 29500);
}

TEST_CASE("a Slurm step meets on its first node, at a port of its own") {
  const MeetingPoint point = meeting(kSrun);
  CHECK(point.host == "gpu08");
  CHECK((point.port >= 15000 && point.port < 29000));
  CHECK(meeting(with(kSrun, {{"SLURM_PROCID", "0"}})).port == point.port);
  for (const char* name : {"SLURM_JOB_ID", "SLURM_STEP_ID"}) {
    CHECK(meeting(with(kSrun, {{name, "1"}})).port != point.port);
    CHECK(meeting(with(kSrun, {{name, "1"}})).job != point.job);
  }
  CHECK(meeting(with(kSrun, {{"SLURM_STEP_NUM_NODES", "1"}})).host == "127.0.0.1");
  CHECK(meeting(with(kSrun, {{"MASTER_ADDR", "boss"}})).port == point.port);
}

TEST_CASE("a bad or missing value is named") {
  const auto [base, name, value] = GENERATE(table<Environment, std::string, std::string>({
      {kScript, "RANK", "2"},
      {kScript, "RANK", "-1"},
      {kScript, "RANK", "1x"},
      {kScript, "RANK", ""},
      {kScript, "WORLD_SIZE", "0"},
      {kScript, "WORLD_SIZE", "99999999999"},
      {kScript, "LOCAL_RANK", "2"},
      {kScript, "LOCAL_WORLD_SIZE", "3"},
      {kScript, "MASTER_ADDR", ""},
      {kScript, "MASTER_PORT", "65536"},
      {kScript, "TRAINER_TIMEOUT", "5m"},
      {kScript, "TRAINER_TIMEOUT", "0"},
      {kScript, "TRAINER_TIMEOUT", "nan"},
      {kOpenMpi, "OMPI_COMM_WORLD_LOCAL_RANK", "2"},
      {with(kMpich, {{"MPI_LOCALNRANKS", "2"}}), "MASTER_ADDR", ""},
      {kSrun, "SLURM_JOB_ID", ""},
      {kSrun, "SLURM_STEP_NODELIST", "gpu[08"},
  }));
  const Environment environment = with(base, {{name, value}});
  CHECK_THROWS_AS(find_placement(environment), InputError);
  CHECK_THROWS_WITH(find_placement(environment), ContainsSubstring("variable " + name + " "));
}

TEST_CASE("TRAINER_TIMEOUT is in seconds") {
  CHECK(find_placement(kScript).value().timeout.count() == 300);
  CHECK(find_placement(with(kScript, {{"TRAINER_TIMEOUT", "2.5"}})).value().timeout.count() == 2.5);
}

TEST_CASE("the first host of a node list") {
  CHECK(first_host("solo") == "solo");
  CHECK(first_host("a-1.cluster,b[1-2]") == "a-1.cluster");
  CHECK(first_host("n[007-012,020],m3") == "n007");
  CHECK(first_host("n[9,11]") == "n9");
  CHECK(first_host("rack[2-3]-node[04,06]-ib,x") == "rack2-node04-ib");
  for (const char* list : {"", ",a", "n[", "n[]", "n[-3]", "n[1-a]", "n1]"}) {
    CHECK_THROWS_AS(first_host(list), InputError);
  }
}

}  // namespace
}  // namespace trainer
