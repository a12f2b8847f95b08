#include "tokenize/unicode/characters.h"

#include <utf8proc.h>

#include <algorithm>

#include "base/utf8.h"

namespace trainer {
namespace {

constexpr CodeRange kRecentUpperCase[] = {
    {0x1c89, 0x1c89}, {0xa7cb, 0xa7cc}, {0xa7da, 0xa7da}, {0xa7dc, 0xa7dc}, {0x10d50, 0x10d65}};
constexpr CodeRange kRecentLowerCase[] = {
    {0x1c8a, 0x1c8a}, {0xa7cd, 0xa7cd}, {0xa7db, 0xa7db}, {0x10d70, 0x10d85}, {0x1df25, 0x1df2a}};
constexpr CodeRange kRecentModifiers[] = {{0x10d4e, 0x10d4e}, {0x10d6f, 0x10d6f}, {0x16d40, 0x16d42},
                                          {0x16d6b, 0x16d6c}, {0x1e030, 0x1e06d}, {0x1e4eb, 0x1e4eb}};
constexpr CodeRange kRecentOtherLetters[] = {
    {0x105c0, 0x105f3}, {0x10d4a, 0x10d4d}, {0x10d4f, 0x10d4f}, {0x10ec2, 0x10ec4}, {0x1123f, 0x11240},
    {0x11380, 0x11389}, {0x1138b, 0x1138b}, {0x1138e, 0x1138e}, {0x11390, 0x113b5}, {0x113b7, 0x113b7},
    {0x113d1, 0x113d1}, {0x113d3, 0x113d3}, {0x11bc0, 0x11be0}, {0x11f02, 0x11f02}, {0x11f04, 0x11f10},
    {0x11f12, 0x11f33}, {0x1342f, 0x1342f}, {0x13441, 0x13446}, {0x13460, 0x143fa}, {0x16100, 0x1611d},
    {0x16d43, 0x16d6a}, {0x18cff, 0x18cff}, {0x1b132, 0x1b132}, {0x1b155, 0x1b155}, {0x1e4d0, 0x1e4ea},
    {0x1e5d0, 0x1e5ed}, {0x1e5f0, 0x1e5f0}, {0x2b739, 0x2b739}, {0x2ebf0, 0x2ee5d}, {0x31350, 0x323af}};
constexpr CodeRange kRecentMarks[] = {{0x897, 0x897},     {0xcf3, 0xcf3},     {0xece, 0xece},     {0x10d69, 0x10d6d},
                                      {0x10efc, 0x10eff}, {0x11241, 0x11241}, {0x113b8, 0x113c0}, {0x113c2, 0x113c2},
                                      {0x113c5, 0x113c5}, {0x113c7, 0x113ca}, {0x113cc, 0x113d0}, {0x113d2, 0x113d2},
                                      {0x113e1, 0x113e2}, {0x11f00, 0x11f01}, {0x11f03, 0x11f03}, {0x11f34, 0x11f3a},
                                      {0x11f3e, 0x11f42}, {0x11f5a, 0x11f5a}, {0x13440, 0x13440}, {0x13447, 0x13455},
                                      {0x1611e, 0x1612f}, {0x1e08f, 0x1e08f}, {0x1e4ec, 0x1e4ef}, {0x1e5ee, 0x1e5ef}};
constexpr CodeRange kRecentNumbers[] = {{0x10d40, 0x10d49}, {0x116d0, 0x116e3}, {0x11bf0, 0x11bf9}, {0x11f50, 0x11f59},
                                        {0x16130, 0x16139}, {0x16d70, 0x16d79}, {0x1ccf0, 0x1ccf9}, {0x1d2c0, 0x1d2d3},
                                        {0x1e4f0, 0x1e4f9}, {0x1e5f1, 0x1e5fa}};
constexpr std::pair<std::string_view, std::span<const CodeRange>> kRecent[] = {
    {"Lu", kRecentUpperCase},    {"Ll", kRecentLowerCase}, {"Lm", kRecentModifiers},
    {"Lo", kRecentOtherLetters}, {"M", kRecentMarks},      {"N", kRecentNumbers}};
constexpr CodeRange kWhitespace[] = {{0x9, 0xd},       {0x20, 0x20},     {0x85, 0x85},     {0xa0, 0xa0},
                                     {0x1680, 0x1680}, {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f},
                                     {0x205f, 0x205f}, {0x3000, 0x3000}};
// Parts of words, though their category does not say so.
constexpr CodeRange kJoinersAndEnclosedLetters[] = {
    {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}};

}  // namespace

bool contains(std::span<const CodeRange> ranges, char32_t code) {
  const auto range = std::partition_point(ranges.begin(), ranges.end(), [&](CodeRange r) { return r.last < code; });
  return range != ranges.end() && range->first <= code;
}

std::vector<CodeRange> recent_members(std::string_view category) {
  std::vector<CodeRange> members;
  for (const auto& [name, ranges] : kRecent) {
    if (name.starts_with(category)) members.insert(members.end(), ranges.begin(), ranges.end());
  }
  return members;
}

bool is_whitespace(char32_t code) { return contains(kWhitespace, code); }

bool is_word_character(char32_t code) {
  const std::string_view category = utf8proc_category_string(static_cast<utf8proc_int32_t>(code));
  if (category == "Cn")
    return std::ranges::any_of(kRecent, [&](const auto& each) { return contains(each.second, code); });
  return category[0] == 'L' || category[0] == 'M' || category == "Nd" || category == "Nl" || category == "Pc" ||
         contains(kJoinersAndEnclosedLetters, code);
}

std::string_view without_leading(std::string_view text, CharacterClass is_dropped) {
  for (Character first; (first = first_character(text)).size > 0 && is_dropped(first.code);)
    text.remove_prefix(first.size);
  return text;
}

std::string_view without_trailing(std::string_view text, CharacterClass is_dropped) {
  for (Character last; (last = last_character(text)).size > 0 && is_dropped(last.code);) text.remove_suffix(last.size);
  return text;
}

}  // namespace trainer
