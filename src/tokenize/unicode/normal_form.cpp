#include "tokenize/unicode/normal_form.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/utf8.h"
#include "tokenize/unicode/characters.h"

namespace trainer {
namespace {

using Codes = std::vector<utf8proc_int32_t>;

// The `tokenizers` library normalizes by Unicode 9, and so leaves alone what has been added since.
constexpr CodeRange kAddedSinceUnicode9[] = {
    {0x558, 0x558},     {0x58b, 0x58c},     {0x5c8, 0x5c9},     {0x7fd, 0x7fd},     {0x897, 0x89f},
    {0x8ca, 0x8d3},     {0x9fe, 0x9fe},     {0xc3c, 0xc3c},     {0xd3b, 0xd3c},     {0xeba, 0xeba},
    {0x1715, 0x1715},   {0x1abf, 0x1af0},   {0x1df6, 0x1dfa},   {0x209d, 0x209f},   {0x32ff, 0x32ff},
    {0xa7f1, 0xa7f4},   {0xa82c, 0xa82c},   {0xab69, 0xab69},   {0x105c9, 0x105c9}, {0x105d2, 0x105d2},
    {0x105da, 0x105da}, {0x105e4, 0x105e4}, {0x10781, 0x10785}, {0x10787, 0x107b0}, {0x107b2, 0x107bf},
    {0x10d24, 0x10d27}, {0x10d69, 0x10d6d}, {0x10eab, 0x10eac}, {0x10ecb, 0x10ecf}, {0x10ef0, 0x10efb},
    {0x10efd, 0x10eff}, {0x10f46, 0x10f50}, {0x10f82, 0x10f85}, {0x11070, 0x11070}, {0x1133b, 0x1133b},
    {0x11382, 0x11385}, {0x1138b, 0x1138b}, {0x1138e, 0x1138e}, {0x11390, 0x11391}, {0x113b8, 0x113b8},
    {0x113bb, 0x113bb}, {0x113c2, 0x113c2}, {0x113c5, 0x113c5}, {0x113c7, 0x113c9}, {0x113ce, 0x113d0},
    {0x1145e, 0x1145e}, {0x11839, 0x1183a}, {0x11930, 0x11930}, {0x11935, 0x11935}, {0x11938, 0x11938},
    {0x1193d, 0x1193e}, {0x11943, 0x11943}, {0x119e0, 0x119e0}, {0x11a34, 0x11a34}, {0x11a47, 0x11a47},
    {0x11a99, 0x11a99}, {0x11d42, 0x11d42}, {0x11d44, 0x11d45}, {0x11d97, 0x11d97}, {0x11f41, 0x11f42},
    {0x1611e, 0x16129}, {0x1612f, 0x1612f}, {0x16d63, 0x16d63}, {0x16d67, 0x16d6a}, {0x16ff0, 0x16ff1},
    {0x1b123, 0x1b126}, {0x1ccd6, 0x1ccf9}, {0x1d127, 0x1d128}, {0x1d250, 0x1d252}, {0x1d25b, 0x1d25c},
    {0x1d25f, 0x1d25f}, {0x1d280, 0x1d281}, {0x1d6a6, 0x1d6a6}, {0x1df95, 0x1df95}, {0x1dfcd, 0x1dfff},
    {0x1e030, 0x1e06d}, {0x1e08f, 0x1e08f}, {0x1e130, 0x1e136}, {0x1e2ae, 0x1e2ae}, {0x1e2ec, 0x1e2ef},
    {0x1e4ec, 0x1e4ef}, {0x1e5ee, 0x1e5ef}, {0x1e6e3, 0x1e6e3}, {0x1e6e6, 0x1e6e6}, {0x1e6ee, 0x1e6ef},
    {0x1e6f5, 0x1e6f5}, {0x1f16c, 0x1f16c}, {0x1fbf0, 0x1fbf9}};
// utf8proc takes this vowel for an empty final consonant, and drops it after a syllable.
constexpr char32_t kHangulVowelOYae = 0x11a7;
constexpr CodeRange kHangulVowelsAndFinals[] = {{0x1160, 0x11ff}};
constexpr size_t kLongestDecomposition = 18;

bool is_left_alone(char32_t code) { return code == kHangulVowelOYae || contains(kAddedSinceUnicode9, code); }
bool is_ascii(char byte) { return (byte & 0x80) == 0; }
int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

void append_decomposed(char32_t code, bool compatible, Codes& codes) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  std::array<utf8proc_int32_t, kLongestDecomposition> parts{};
  const utf8proc_ssize_t count =
      utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(), parts.size(), options, nullptr);
  codes.insert(codes.end(), parts.begin(), parts.begin() + count);
}

// utf8proc's own sort takes quadratic time on a long run of marks.
void sort_marks(Codes& codes) {
  const auto is_starter = [](utf8proc_int32_t code) { return combining_class(code) == 0; };
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if_not(run, codes.end(), is_starter);
    const auto end = std::find_if(run, codes.end(), is_starter);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, combining_class);
    run = end;
  }
}

// Moves decomposed characters to the end of a text.
void flush(Codes& codes, bool composed, std::string& text) {
  if (codes.empty()) return;
  sort_marks(codes);
  if (composed) {
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  }
  for (const utf8proc_int32_t code : codes) text += to_utf8(code);
  codes.clear();
}

}  // namespace

std::string NormalForm::apply(std::string_view text) const {
  std::string result;
  result.reserve(text.size());
  Codes pending;
  while (!text.empty()) {
    // Of a run of ASCII, only the last character can change, by taking an accent.
    const size_t ascii = std::ranges::find_if_not(text, is_ascii) - text.begin();
    const Character next = first_character(text);
    const size_t unchanged = ascii > 1 ? ascii - 1 : is_left_alone(next.code) ? next.size : 0;
    if (unchanged > 0) {
      flush(pending, composed, result);
      result += text.substr(0, unchanged);
      text.remove_prefix(unchanged);
    } else {
      append_decomposed(next.code, compatible, pending);
      text.remove_prefix(next.size);
    }
  }
  flush(pending, composed, result);
  return result;
}

std::optional<char32_t> NormalForm::image(char32_t code) const {
  if (code < 0x80 || is_left_alone(code)) return code;
  Codes parts;
  append_decomposed(code, compatible, parts);
  const bool is_mark = utf8proc_category_string(parts[0])[0] == 'M';
  if (is_mark || contains(kHangulVowelsAndFinals, parts[0])) return std::nullopt;
  std::string text;
  flush(parts, composed, text);
  const Character first = first_character(text);
  return first.size == text.size() ? std::optional(first.code) : std::nullopt;
}

}  // namespace trainer
