#include "base/json_tree.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "base/error.h"

namespace trainer {
namespace {

constexpr size_t kDeepestNesting = 64;

// Hears the parser's events.
class TreeBuilder {
 public:
  Json take() { return std::move(open_.front().values.front()); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_array(size_t /*size*/) { return enter(); }
  bool start_object(size_t /*size*/) { return enter(); }
  bool end_array() { return add(std::move(leave().values)); }

  bool key(std::string& name) {
    open_.back().keys.push_back(name);
    if (!open_.back().seen.insert(name).second) throw InputError("the key {} is given twice", path());
    return true;
  }

  bool end_object() {
    Level level = leave();
    // As the vector that it is, since its own `emplace` searches all keys.
    Json::object_t members;
    members.reserve(level.keys.size());
    for (size_t i = 0; i < level.keys.size(); ++i)
      members.emplace_back(std::move(level.keys[i]), std::move(level.values[i]));
    return add(std::move(members));
  }

  template <class Exception>
  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Exception& error) {
    throw error;
  }

 private:
  struct Level {
    Json::array_t values;
    std::vector<std::string> keys;  // none in a list
    std::set<std::string> seen;
  };

  bool add(Json value) {
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool enter() {
    if (open_.size() > kDeepestNesting) throw InputError("nested more than {} deep", kDeepestNesting);
    open_.emplace_back();
    return true;
  }

  Level leave() {
    Level level = std::move(open_.back());
    open_.pop_back();
    return level;
  }

  std::string path() const {
    std::string result;
    for (const Level& level : open_) {
      if (!level.keys.empty()) result += (result.empty() ? "" : ".") + level.keys.back();
    }
    return result;
  }

  std::vector<Level> open_ = std::vector<Level>(1);  // the first holds the result
};

}  // namespace

Json json_tree(std::string_view text, bool allow_comments) {
  TreeBuilder builder;
  Json::sax_parse(text, &builder, Json::input_format_t::json, /*strict=*/true, allow_comments);
  return builder.take();
}

Json json_or_null(std::string_view text) {
  try {
    return json_tree(text);
  } catch (const Json::exception&) {
    return nullptr;
  } catch (const InputError&) {
    return nullptr;
  }
}

std::string why_not_json(std::string_view text, size_t position, const std::exception& error) {
  // The parser stops at a word's first letter, or at the second of "nan", which begins as "null" does.
  for (const size_t back : {1, 2}) {
    const std::string_view rest = text.substr(std::min(position - back, text.size()));
    for (const std::string_view word : {"NaN", "nan", "Infinity", "inf"}) {
      if (rest.starts_with(word)) return fmt::format("{} is no number in JSON; write null or a finite number", word);
    }
  }
  return plain_reason(error);
}

}  // namespace trainer
