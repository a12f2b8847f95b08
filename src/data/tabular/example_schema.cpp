#include "data/tabular/example_schema.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/tabular/labels.h"

namespace trainer {
namespace {

constexpr std::string_view kInputTypes[] = {"fractions", "numbers", "uint8"};

// Each is a number from 1, as in a config, and a name.
Json columns_as_json(const std::vector<DataColumn>& columns) {
  Json list = Json::array();
  for (const DataColumn& column : columns) list.push_back({{"column", column.index + 1}, {"name", column.name}});
  return list;
}

std::vector<DataColumn> columns_in(const Json& list) {
  std::vector<DataColumn> columns;
  for (const Json& column : list) columns.push_back({column.at("column").get<size_t>() - 1, column.at("name")});
  return columns;
}

}  // namespace

std::optional<ExampleSchema> ExampleSchema::of_model(const fs::path& folder) {
  const Json config = read_json(folder / "config.json");
  if (!config.contains(kKey)) return std::nullopt;
  try {
    const Json& data = config[kKey];
    ExampleSchema schema{.classes = data.at("classes")};
    schema.columns.inputs = columns_in(data.at("inputs"));
    schema.columns.labels = columns_in(data.at("labels"));
    schema.columns.width = data.at("columns");
    if (!data.at("divide_by").is_null()) schema.divide_by = data["divide_by"].get<double>();
    const auto* type = std::ranges::find(kInputTypes, data.at("input_type").get<std::string>());
    schema.input_type =
        type == std::end(kInputTypes) ? InputType::kNumbers : static_cast<InputType>(type - kInputTypes);
    schema.largest_input = data.at("largest_input");
    schema.objective = data.value("objective", "");
    schema.is_autoencoder = data.value("autoencode", false);
    if (!data.contains("mean") && !data.contains("deviation")) return schema;
    const auto& [mean, deviation] =
        schema.standardization.emplace(Standardization{data.at("mean"), data.at("deviation")});
    if (mean.size() != config.at("widths").at(0) || deviation.size() != mean.size() ||
        std::ranges::any_of(deviation, [](double value) { return value <= 0; })) {
      throw InputError("{}: each input needs a mean, and a deviation above 0", (folder / "config.json").string());
    }
    return schema;
  } catch (const Json::exception& error) {
    throw InputError("{}: \"{}\": {}", (folder / "config.json").string(), kKey, plain_reason(error));
  }
}

Json ExampleSchema::to_json() const {
  Json data = {{"classes", classes}, {"divide_by", divide_by ? Json(*divide_by) : Json()}};
  data["input_type"] = kInputTypes[static_cast<size_t>(input_type)];
  data["largest_input"] = largest_input;
  data["columns"] = columns.width;
  data["labels"] = columns_as_json(columns.labels);
  data["inputs"] = columns_as_json(columns.inputs);
  data["objective"] = objective;
  data["autoencode"] = is_autoencoder;
  if (standardization) data.update({{"mean", standardization->mean}, {"deviation", standardization->deviation}});
  return data;
}

std::vector<std::pair<std::string, std::string>> ExampleSchema::differences(const ExampleSchema& other) const {
  std::vector<std::pair<std::string, std::string>> found;
  if (classes != other.classes) {
    found.emplace_back("data.classes",
                       fmt::format("the classes were {} and are now {}", some_of(classes), some_of(other.classes)));
  }
  if (columns.has_names() && other.columns.has_names() && columns.names() != other.columns.names()) {
    found.emplace_back("data.label_column", fmt::format("the columns were {} and are now {}", some_of(columns.names()),
                                                        some_of(other.columns.names())));
  }
  if (divisor() != other.divisor()) {
    found.emplace_back("data.divide_by",
                       fmt::format("inputs were divided by {} and are now by {}", divisor(), other.divisor()));
  }
  return found;
}

}  // namespace trainer
