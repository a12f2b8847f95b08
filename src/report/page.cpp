#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/text.h"
#include "report/report.h"

namespace trainer {
namespace {

constexpr std::string_view kTemplate =
#include "page_template.inc"
    ;
constexpr std::string_view kPlaceOfRuns = "{{runs}}";

// Counts stay exact. Other numbers keep the six digits that anyone reads, which halves the page.
Json shortened(std::optional<double> value) {
  if (!value || !std::isfinite(*value)) return nullptr;
  if (std::abs(*value) < 0x1p53 && *value == std::floor(*value)) return static_cast<int64_t>(*value);
  return Json::parse(fmt::format("{:.6g}", *value));
}

// curves.js unpacks these two forms.
Json describe(const Series::Bin& bin) {
  const auto if_any = [&](double value) { return bin.values > 0 ? shortened(value) : Json(); };
  const Json mean = if_any(bin.sum / static_cast<double>(std::max<int64_t>(bin.values, 1)));
  if (bin.size() == 1) return {bin.first_step, mean};
  return {bin.first_step,        mean,         bin.last_step,          bin.nulls,
          if_any(bin.low.value), bin.low.step, if_any(bin.high.value), bin.high.step};
}

Json describe(const std::string& name, const Series& series) {
  Json bins = Json::array();
  Series::Bin whole;
  for (const Series::Bin& bin : series.bins()) {
    bins.push_back(describe(bin));
    whole.absorb(bin);
  }
  return {{"name", name},
          {"count", whole.values},
          {"sum", shortened(whole.sum)},
          {"last", shortened(series.last_value())},
          {"bins", std::move(bins)}};
}

// Names are values and never keys, so that none can mean something to JavaScript.
Json describe(const RunSummary::SeriesByField& fields) {
  Json list = Json::array();
  for (const auto& [name, series] : fields) list.push_back(describe(name, series));
  return list;
}

Json describe(const RunSummary::Launch& launch) {
  return {{"step", launch.step},
          {"device", launch.device},
          {"precision", launch.precision},
          {"world_size", shortened(launch.world_size)},
          {"parameters", shortened(launch.parameters)},
          {"total_steps", shortened(launch.total_steps)}};
}

Json describe(const RunSummary& run) {
  Json result = {{"name", run.name},          {"last_step", run.last_step},         {"end_reason", run.end_reason},
                 {"launches", Json::array()}, {"training", describe(run.training)}, {"evaluation", Json::array()},
                 {"spans", Json::array()}};
  for (const RunSummary::Launch& launch : run.launches) result["launches"].push_back(describe(launch));
  for (const auto& [name, fields] : run.evaluation) {
    result["evaluation"].push_back({{"name", name}, {"fields", describe(fields)}});
  }
  for (const auto& [name, times] : run.spans) {
    Json span = describe(name, times.mean);
    span["slowest_sum"] = shortened(times.slowest_sum);
    span["within_step"] = times.within_step;
    result["spans"].push_back(std::move(span));
  }
  return result;
}

}  // namespace

std::string report_page(const std::vector<RunSummary>& runs) {
  Json list = Json::array();
  for (const RunSummary& run : runs) list.push_back(describe(run));
  std::string page(kTemplate);
  // Without a "<" no name can end the script element that holds it.
  page.replace(page.find(kPlaceOfRuns), kPlaceOfRuns.size(), replace_all(to_text(list), "<", "\\u003c"));
  return page;
}

}  // namespace trainer
