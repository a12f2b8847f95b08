// A register that lives within one run of straight-line code gives its row to another when it dies.
#include <utility>

#include "ptx/program.h"

namespace gpusim {
namespace {

constexpr uint32_t kNone = ~0U;

struct Lifetime {
  uint32_t run = kNone;  // where it is first mentioned
  uint32_t last_mention = 0;
  bool is_temporary = false;
  uint32_t row = kNone;
};

// Visits what the instruction reads before what it writes.
template <class Visit>
void for_each_register(Instruction& instruction, const Visit& visit) {
  const auto consider = [&](Operand& operand, bool overwrites) {
    if (operand.is_register && operand.index >= kSpecialRegisters) visit(operand, overwrites);
  };
  consider(instruction.guard, false);
  consider(instruction.members, false);
  for (Operand& source : instruction.sources) consider(source, false);
  for (Operand& result : instruction.results) consider(result, !instruction.guard.is_register);
  for (Operand& sum : instruction.accumulators) consider(sum, false);
}

std::vector<Lifetime> find_lifetimes(Kernel& kernel) {
  std::vector<bool> is_target(kernel.code.size());
  for (const Instruction& instruction : kernel.code) {
    if (instruction.flow == Flow::kBranch) is_target[instruction.mode] = true;
  }
  std::vector<Lifetime> lifetimes(kernel.register_count);
  for (uint32_t at = 0, run = 0; at < kernel.code.size(); ++at) {
    run += is_target[at];
    for_each_register(kernel.code[at], [&](const Operand& operand, bool overwrites) {
      Lifetime& lifetime = lifetimes[operand.index];
      if (lifetime.run == kNone) lifetime = {run, at, overwrites};
      lifetime.is_temporary &= lifetime.run == run;
      // A wgmma goes on using its registers after it has been passed.
      lifetime.is_temporary &= kernel.code[at].accumulators.empty();
      lifetime.last_mention = at;
    });
  }
  return lifetimes;
}

}  // namespace

void share_registers(Kernel& kernel) {
  std::vector<Lifetime> lifetimes = find_lifetimes(kernel);
  std::vector<uint32_t> free_rows, dying_rows;
  kernel.register_count = kSpecialRegisters;
  for (uint32_t at = 0; at < kernel.code.size(); ++at) {
    for_each_register(kernel.code[at], [&](Operand& operand, bool) {
      Lifetime& lifetime = lifetimes[operand.index];
      if (lifetime.row == kNone && lifetime.is_temporary && !free_rows.empty()) {
        lifetime.row = free_rows.back();
        free_rows.pop_back();
      }
      if (lifetime.row == kNone) lifetime.row = kernel.register_count++;
      if (lifetime.last_mention == at && std::exchange(lifetime.is_temporary, false))
        dying_rows.push_back(lifetime.row);
      operand.index = lifetime.row;
    });
    free_rows.insert(free_rows.end(), dying_rows.begin(), dying_rows.end());
    dying_rows.clear();
  }
}

}  // namespace gpusim
