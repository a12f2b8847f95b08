// Integer and bitwise instructions, and moves. One 64-bit formula serves every width.
#include <algorithm>

#include "core/diagnostics.h"
#include "core/vectorise.h"
#include "ptx/machine.h"

namespace gpusim {
namespace {

using U = uint64_t;
using Wide = __int128_t;
using UnsignedWide = __uint128_t;

// The operands of one lane, and the instruction's type.
struct Lane {
  U a, b, c, d;
  U mask, sign, bits, mode;

  U extend(U x) const { return ((x & mask) ^ sign) - sign; }
  U ordered(U x) const { return (x & mask) ^ sign; }  // compares as unsigned in the order of the type
  Wide exact(U x) const { return sign ? Wide{static_cast<int64_t>(extend(x))} : Wide{extend(x)}; }
  U high_product() const { return static_cast<U>(static_cast<UnsignedWide>(exact(a)) * exact(b) >> bits); }
};

template <U (*Formula)(Lane)>
void apply(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const auto& s = instruction.sources;
  const Row &a = warp[s[0]], &b = warp[s[1]], &c = warp[s[2]], &d = warp[s[3]];
  const U mask = instruction.type.mask(), sign = instruction.type.sign_bit(), bits = instruction.type.bits;
  const U mode = instruction.mode;
  Row result;
  for (int i = 0; i < kLanes; ++i) result[i] = Formula({a[i], b[i], c[i], d[i], mask, sign, bits, mode});
  warp.write(instruction.results[0], result, lanes);
}

U move(Lane x) { return x.a; }
U add(Lane x) { return x.a + x.b; }
U subtract(Lane x) { return x.a - x.b; }
U negate(Lane x) { return -x.a; }
U absolute(Lane x) { return x.a & x.sign ? -x.a : x.a; }
U minimum(Lane x) { return x.ordered(x.a) < x.ordered(x.b) ? x.a : x.b; }
U maximum(Lane x) { return x.ordered(x.a) > x.ordered(x.b) ? x.a : x.b; }
U multiply_low(Lane x) { return x.a * x.b + x.c; }
U multiply_wide(Lane x) { return x.extend(x.a) * x.extend(x.b) + x.c; }
U multiply_high(Lane x) { return (x.extend(x.a) * x.extend(x.b) >> x.bits) + x.c; }
U multiply_high_64(Lane x) { return x.high_product() + x.c; }
U bit_and(Lane x) { return x.a & x.b; }
U bit_or(Lane x) { return x.a | x.b; }
U bit_xor(Lane x) { return x.a ^ x.b; }
U bit_not(Lane x) { return ~x.a; }
U choose(Lane x) { return x.c & 1 ? x.a : x.b; }
U shift_left(Lane x) { return (x.a << (x.b & 63)) & -U{(x.b & 0xffffffc0) == 0}; }
U shift_right(Lane x) { return ((x.a & x.mask) >> (x.b & 63)) & -U{(x.b & 0xffffffc0) == 0}; }
U shift_right_signed(Lane x) { return static_cast<int64_t>(x.extend(x.a)) >> std::min<U>(x.b & 0xffffffff, 63); }
U population(Lane x) { return std::popcount(x.a & x.mask); }
U leading_zeros(Lane x) { return x.bits - std::bit_width(x.a & x.mask); }
U pack_2(Lane x) { return (x.a & x.mask) | x.b << x.bits; }
U pack_4(Lane x) {
  return (x.a & x.mask) | (x.b & x.mask) << x.bits | (x.c & x.mask) << 2 * x.bits | x.d << 3 * x.bits;
}

U reverse_bits(Lane x) {
  U reversed = 0;
  for (U bit = 0; bit < x.bits; ++bit) reversed |= (x.a >> bit & 1) << (x.bits - 1 - bit);
  return reversed;
}

// `mode` asks for the shift amount in place of the position.
U find_top_bit(Lane x) {
  const U width = std::bit_width((x.a & x.sign ? ~x.a : x.a) & x.mask);
  return width && x.mode ? x.bits - width : width - 1;
}

U extract_field(Lane x) {
  const U position = x.b & 255, length = x.c & 255;
  const U kept = position < x.bits ? low_bits(std::min(length, x.bits - position)) : 0;
  const bool negative = x.sign && length && (x.a >> std::min(position + length - 1, x.bits - 1) & 1);
  return (x.a >> (position & 63) & kept) | (negative ? ~kept : 0);
}

U insert_field(Lane x) {
  const U position = x.c & 255, field = position < x.bits ? low_bits(x.d & 255) << position : 0;
  return (x.b & ~field) | (x.a << (position & 63) & field);
}

// `mode` is set for .clamp.
U limit_to_32(U amount, U mode) { return mode ? std::min<U>(amount & 0xffffffff, 32) : amount & 31; }
U funnel_left(Lane x) { return pack_2(x) << limit_to_32(x.c, x.mode) >> 32; }
U funnel_right(Lane x) { return pack_2(x) >> limit_to_32(x.c, x.mode); }
U make_mask(Lane x) { return low_bits(limit_to_32(x.b, x.mode)) << limit_to_32(x.a, x.mode); }

U permute_bytes(Lane x) {
  const auto pick = [&](U i) {
    const U selector = x.c >> 4 * i, byte = pack_2(x) >> 8 * (selector & 7) & 255;
    return (selector & 8 ? -(byte >> 7) & 255 : byte) << 8 * i;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

U look_up_table(Lane x) {
  U result = 0;
  for (U row = 0; row < 8; ++row) {
    result |= -(x.d >> row & 1) & (row & 4 ? x.a : ~x.a) & (row & 2 ? x.b : ~x.b) & (row & 1 ? x.c : ~x.c);
  }
  return result;
}

// Bits 0 to 2 of `mode` accept less, equal and greater.
U compare(Lane x) {
  const U a = x.ordered(x.a), b = x.ordered(x.b);
  const U holds = (a < b ? x.mode : a == b ? x.mode >> 1 : x.mode >> 2) & 1;
  return combine_predicates(x.mode, holds, x.c);
}

// Hardware gives an unspecified value for a zero divisor, and compilers do not divide on speculation.
template <bool kRemainder>
void divide(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const Lane type{0, 0, 0, 0, instruction.type.mask(), instruction.type.sign_bit(), 0, 0};
  for_each_lane(lanes, [&](int lane) {
    const U a = type.extend(warp[instruction.sources[0]][lane]), b = type.extend(warp[instruction.sources[1]][lane]);
    if (b == 0 && !warp.undefined_bits(instruction.sources[1], lane))
      fault("thread ", warp.thread(lane), " divides by zero");
    U quotient = b ? a / b : 0;
    if (type.sign && b) quotient = b == ~U{0} ? -a : static_cast<int64_t>(a) / static_cast<int64_t>(b);
    warp.registers[instruction.results[0].index][lane] = kRemainder ? a - quotient * b : quotient;
  });
}

void unpack(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  Row rest = warp[instruction.sources[0]];
  for (int i = 0; i < instruction.result_count; ++i) {
    warp.write(instruction.results[i], rest, lanes);
    for (U& value : rest) value >>= instruction.type.bits;
  }
}

enum CarryMode : uint32_t { kAdd, kSubtract, kMultiplyLow, kMultiplyHigh };

// The carry comes in as source 3 and leaves as result 1. After a subtraction it means "no borrow".
void add_with_carry(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const auto& s = instruction.sources;
  const Type type = instruction.type;
  for_each_lane(lanes, [&](int i) {
    const Lane x{warp[s[0]][i], warp[s[1]][i],   warp[s[2]][i], warp[s[3]][i],
                 type.mask(),   type.sign_bit(), type.bits,     0};
    const U mode = instruction.mode, carry = s[3].is_register ? x.d & 1 : mode == kSubtract;
    const U left = mode == kMultiplyLow ? x.a * x.b : mode == kMultiplyHigh ? x.high_product() : x.a;
    const U right = mode == kAdd ? x.b : mode == kSubtract ? ~x.b : x.c;
    const UnsignedWide sum = UnsignedWide{left & x.mask} + (right & x.mask) + carry;
    warp.registers[instruction.results[0].index][i] = static_cast<U>(sum);
    if (instruction.result_count == 2) warp.registers[kCarry][i] = static_cast<U>(sum >> x.bits);
  });
}

template <U (*Formula)(Lane)>
bool use(Instruction& instruction, uint8_t moved_sources = 0) {
  instruction.run = vectorised<apply<Formula>>();
  instruction.moved_sources = moved_sources;
  return true;
}

bool select_carry(Opcode& opcode, Instruction& instruction, bool carry_in, bool carry_out) {
  const std::string_view name = opcode.name().substr(0, 3);
  if (name != "add" && name != "sub" && name != "mad") return false;
  instruction.mode = name == "add" ? kAdd : name == "sub" ? kSubtract : kMultiplyLow + opcode.take_one_of({"lo", "hi"});
  instruction.source_count = 4;
  if (carry_in) instruction.sources[3] = {kCarry, 1, true};
  if (carry_out) instruction.results[instruction.result_count++] = {kCarry, 1, true};
  instruction.run = add_with_carry;
  return true;
}

bool select_move(Instruction& instruction) {
  instruction.type.bits /= instruction.source_count * instruction.result_count;
  if (instruction.source_count == 2) return use<pack_2>(instruction, 0b11);
  if (instruction.source_count == 4) return use<pack_4>(instruction, 0b1111);
  use<move>(instruction, 1);
  if (instruction.result_count > 1) instruction.run = vectorised<unpack>();
  return true;
}

bool select_arithmetic(Opcode& opcode, Instruction& in) {
  const std::string_view name = opcode.name();
  const bool carry_in = name == "addc" || name == "subc" || name == "madc", carry_out = opcode.take("cc");
  if (carry_in || carry_out) return select_carry(opcode, in, carry_in, carry_out);
  if (name == "add") return use<add>(in);
  if (name == "sub") return use<subtract>(in);
  if (name == "neg") return use<negate>(in);
  if (name == "abs") return use<absolute>(in);
  if (name == "min") return use<minimum>(in);
  if (name == "max") return use<maximum>(in);
  if (name == "setp") return take_comparison(opcode, in) && use<compare>(in);
  if (name == "div" || name == "rem") {
    in.run = name == "div" ? divide<false> : divide<true>;
    return true;
  }
  if (name != "mul" && name != "mad") return false;
  if (opcode.take("lo")) return use<multiply_low>(in);
  if (opcode.take("wide")) return use<multiply_wide>(in);
  return opcode.take("hi") && (in.type.bits == 64 ? use<multiply_high_64>(in) : use<multiply_high>(in));
}

bool select_bitwise(Opcode& opcode, Instruction& in) {
  const std::string_view name = opcode.name();
  if (name == "and") return use<bit_and>(in, 0b11);
  if (name == "or") return use<bit_or>(in, 0b11);
  if (name == "xor") return use<bit_xor>(in);
  if (name == "not") return use<bit_not>(in, 1);
  if (name == "lop3") return use<look_up_table>(in);
  if (name == "shl") return use<shift_left>(in, 1);
  if (name == "shr") return in.type.sign_bit() ? use<shift_right_signed>(in, 1) : use<shift_right>(in, 1);
  if (name == "popc") return use<population>(in);
  if (name == "clz") return use<leading_zeros>(in);
  if (name == "brev") return use<reverse_bits>(in, 1);
  if (name == "bfe") return use<extract_field>(in, 1);
  if (name == "bfi") return use<insert_field>(in, 0b11);
  if (name == "prmt") return use<permute_bytes>(in, 0b11);
  if (name == "bfind") {
    in.mode = opcode.take("shiftamt");
    return use<find_top_bit>(in);
  }
  if (name != "bmsk" && name != "shf") return false;
  in.mode = opcode.take_one_of({"wrap", "clamp"}) == 1;
  if (name == "bmsk") return use<make_mask>(in);
  return opcode.take("l") ? use<funnel_left>(in, 0b11) : opcode.take("r") && use<funnel_right>(in, 0b11);
}

}  // namespace

bool select_integer(Opcode& opcode, Instruction& instruction) {
  instruction.type = opcode.take_type();
  if (opcode.name() == "mov") return select_move(instruction);
  if (instruction.result_count != 1) return false;
  if (opcode.name() == "selp") return use<choose>(instruction, 0b11);
  if (!instruction.type.is_integer()) return false;
  return select_arithmetic(opcode, instruction) || select_bitwise(opcode, instruction);
}

}  // namespace gpusim
