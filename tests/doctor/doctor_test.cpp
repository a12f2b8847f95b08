// That the doctor sees what is wrong. cli/test_doctor.py runs it on a machine where nothing is.
#include <cmath>

#include "comm/communicator.h"
#include "doctor/checks.h"
#include "doctor/trial.h"
#include "kernels/devices.h"
#include "tests/support/catch.h"

namespace trainer {
namespace {

// Rank 0 of two, whose peer never delivers.
class DeafCommunicator final : public Communicator {
 public:
  Ticket all_reduce(const Tensor& /*tensor*/) override { return {}; }
  Ticket reduce_scatter(const Tensor& /*tensor*/) override { return {}; }
  Ticket all_gather(const Tensor& /*tensor*/) override { return {}; }
  void wait_for(uint64_t /*number*/) override {}
};

double difference_of(const std::vector<float>& actual, const std::vector<float>& expected) {
  const std::unique_ptr<Backend> cpu = open_cpu(1);
  Trial trial(*cpu, DType::kBf16, {});
  Trial reference(*cpu, DType::kF32, {});
  trial.result(trial.random(3, 8));
  reference.result(reference.random(3, 8));
  trial.result(trial.filled(DType::kBf16, 2, 1, actual));
  reference.result(reference.filled(DType::kF32, 2, 1, expected));
  return relative_difference(trial, reference);
}

}  // namespace

TEST_CASE("a kernel's difference is relative, and a result that shows nothing fails") {
  CHECK(difference_of({3, 4}, {3, 4}) == 0);
  CHECK(std::abs(difference_of({3, 5}, {3, 4}) - 0.2) < 1e-12);
  CHECK(difference_of({0, 0}, {3, 4}) == 1);
  CHECK(std::isinf(difference_of({3, NAN}, {3, 4})));
  CHECK(std::isinf(difference_of({0, 0}, {0, 0})));
}

TEST_CASE("collectives that lose a rank's part are caught") {
  DeafCommunicator deaf;
  const auto wrong = wrong_elements(*open_cpu(1), {.index = 0, .count = 2, .communicator = &deaf});
  // In each of two types: all 100,000 elements, its own half, and the other half.
  CHECK(wrong ==
        std::map<std::string, int64_t>{{"all_reduce", 200'000}, {"reduce_scatter", 100'000}, {"all_gather", 100'000}});
}

TEST_CASE("a rank's binding is checked against its share of the cores") {
  const auto advice = [](const Binding& binding) { return check_binding(binding).advice; };
  CHECK(advice({{0, 1, 2, 3}, 8, 4, 4, 2, "mpirun"}).empty());
  CHECK(advice({{3}, 8, 1, 1, 8, "mpirun"}).empty());
  CHECK(advice({{3}, 8, 1, 1, 2, "mpirun"}) == "add --bind-to none to mpirun");
  CHECK(advice({{3}, 8, 1, 1, 2, "srun"}) == "give srun --cpus-per-task");
  CHECK(advice({{0, 1, 2, 3}, 4, 2, 4, 2, "--nproc"}) == "unset OMP_NUM_THREADS, or set it to 2");
  CHECK(advice({{0, 1, 2, 3}, 4, 2, 1, 2, "torchrun"}) == "to train on the CPU, set OMP_NUM_THREADS to 2");
  CHECK(check_binding({{0, 1, 2, 5, 7, 8}, 16, 6, 6}).text == "6, on cores 0-2,5,7-8 of 16");
}

}  // namespace trainer
