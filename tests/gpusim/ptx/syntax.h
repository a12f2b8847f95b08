// The words of PTX: tokens, types, declarations and opcodes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gpusim {

enum class Kind : uint8_t { kUnsigned, kSigned, kFloat, kHalf, kBfloat, kTf32 };
enum class Space : uint8_t { kGeneric, kGlobal, kShared, kLocal, kParameter };

constexpr uint64_t low_bits(uint64_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

// Untyped bits and predicates count as unsigned. A pair such as bf16x2 is a 16-bit kind with 32 bits.
struct Type {
  Kind kind = Kind::kUnsigned;
  uint8_t bits = 0;

  bool operator==(const Type&) const = default;
  bool is_integer() const { return kind == Kind::kUnsigned || kind == Kind::kSigned; }
  bool is_16_bit_float() const { return kind == Kind::kHalf || kind == Kind::kBfloat; }
  uint64_t mask() const { return low_bits(bits); }
  uint64_t sign_bit() const { return kind == Kind::kSigned ? uint64_t{1} << (bits - 1) : 0; }
};

constexpr Type kF32{Kind::kFloat, 32}, kF64{Kind::kFloat, 64};

std::optional<Type> parse_type(std::string_view name);
std::optional<Space> parse_space(std::string_view name);

// The bits of a number, for use as a value of the given type.
uint64_t parse_literal(std::string_view text, bool negative, Type type);

// A token is a punctuation mark, a string, or a word, which may hold dots. It is empty at the end of the text.
class Lexer {
 public:
  explicit Lexer(std::string_view text) : rest_(text) { next(); }
  std::string_view peek() const { return token_; }
  std::string_view next();
  bool accept(std::string_view token);
  void expect(std::string_view token);
  int64_t integer();
  void skip_line();
  std::string_view skip_braces();  // returns the text inside them

 private:
  std::string_view rest_, token_;
};

struct Variable {
  std::string_view name;
  Space space = Space::kGlobal;
  Type type;
  uint64_t bytes = 0;  // 0 for dynamic shared memory
  uint64_t alignment = 1;
  std::string_view initialiser;
};

// Reads from just after the state space to the end of the initialiser.
Variable parse_variable(Lexer& lexer, Space space);

// A name such as ld.global.v4.f32. Whoever implements it takes each modifier that it honours, and any that remains
// makes the instruction unsupported.
class Opcode {
 public:
  explicit Opcode(std::string_view text);
  std::string_view name() const { return name_; }
  bool take(std::string_view modifier);
  int take_one_of(std::initializer_list<std::string_view> modifiers);  // its position, or -1
  void drop_prefixed(std::string_view prefix);
  Type take_type();  // has no bits if there is none
  Space take_space();
  Type last_type() const;
  bool all_taken() const { return modifiers_.empty(); }

 private:
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
};

}  // namespace gpusim
