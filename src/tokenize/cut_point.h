// What the stages of a tokenizer need to know about the places where a text is taken apart.
#pragma once

#include <cstdint>

namespace trainer {

// What comes before a piece of text. Stages that put a space in front of a piece decide by this.
enum class Preceded : uint8_t { kByNothing, kByAddedToken, kByCut };

// The characters on either side of a place where a document might be cut.
struct CutPoint {
  char32_t left;
  char32_t right;
};

}  // namespace trainer
