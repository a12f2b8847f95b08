// A regular expression that was written for Oniguruma, run by PCRE2.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

struct pcre2_real_code_8;

namespace trainer {

class Pattern {
 public:
  // Refuses, with an InputError, all syntax on whose meaning the two engines are not known to agree.
  explicit Pattern(std::string_view expression);

  // The first match, which is never empty. The text must be valid UTF-8.
  std::optional<std::string_view> find(std::string_view text) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace trainer
