#include "tokenize/normalizer.h"

#include "base/text.h"
#include "base/utf8.h"

namespace trainer {

std::string Replacement::apply(std::string_view text) const { return replace_all(text, to_utf8(from), to_utf8(to)); }

Normalizer::Normalizer(const Field& definition) {
  for (const Field& step : definition.steps("normalizers")) {
    const std::string type = step["type"].text();
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      steps_.emplace_back(NormalForm{.composed = type.ends_with('C'), .compatible = type.starts_with("NFK")});
    } else if (type == "Replace") {
      const Field from = step["pattern"]["String"];
      if (from.is_null()) step["pattern"].refuse_unsupported("a String");
      steps_.emplace_back(Replacement{from.character(), step["content"].character()});
    } else if (type == "Prepend") {
      steps_.emplace_back(Prefix{step["prepend"].character()});
    } else {
      step["type"].refuse_unsupported("NFC, NFD, NFKC, NFKD, Prepend, Replace and Sequence");
    }
  }
}

std::string_view Normalizer::apply(std::string_view text, Preceded preceded, std::string& storage) const {
  for (const auto& step : steps_) {
    if (const auto* form = std::get_if<NormalForm>(&step)) {
      text = storage = form->apply(text);
    } else if (const auto* replacement = std::get_if<Replacement>(&step)) {
      text = storage = replacement->apply(text);
    } else if (preceded != Preceded::kByCut) {
      text = storage = to_utf8(std::get<Prefix>(step).code).append(text);
    }
  }
  return text;
}

std::optional<CutPoint> Normalizer::image(CutPoint point, char32_t following) const {
  const std::optional<char32_t> left = image(point.left);
  const std::optional<char32_t> right = image(point.right);
  if (!left || !right || !image(following)) return std::nullopt;
  return CutPoint{*left, *right};
}

std::optional<char32_t> Normalizer::image(char32_t code) const {
  for (const auto& step : steps_) {
    if (const auto* replacement = std::get_if<Replacement>(&step)) code = replacement->image(code);
    if (const auto* form = std::get_if<NormalForm>(&step)) {
      const std::optional<char32_t> normal = form->image(code);
      if (!normal) return std::nullopt;
      code = *normal;
    }
  }
  return code;
}

}  // namespace trainer
