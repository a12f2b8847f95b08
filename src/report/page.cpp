#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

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

Json describe(const RunSummary::Group& group) {
  Json completions = Json::array();
  for (const auto& [text, reward, advantage, is_truncated] : group.completions) {
    completions.push_back({{"text", text},
                           {"reward", shortened(reward)},
                           {"advantage", shortened(advantage)},
                           {"is_truncated", is_truncated}});
  }
  return {{"prompt", group.prompt}, {"completions", std::move(completions)}};
}

void add_texts(const RunSummary& run, Json& result) {
  for (const char* key : {"samples", "rollouts"}) result[key] = Json::array();
  for (const RunSummary::Sample& each : run.samples)
    result["samples"].push_back(
        {{"step", each.step}, {"prompt", each.prompt}, {"text", each.text}, {"is_reply", each.is_reply}});
  for (const auto& [step, groups] : run.rollouts) {
    Json list = Json::array();
    for (const RunSummary::Group& group : groups) list.push_back(describe(group));
    result["rollouts"].push_back({{"step", step}, {"groups", std::move(list)}});
  }
}

// Among the runs whose config is known. A key that one lacks counts as null there.
std::set<std::string> differing_settings(const std::vector<RunSummary>& runs) {
  std::set<std::string> keys;
  for (const RunSummary& run : runs) {
    for (const auto& setting : run.settings) {
      const auto differs = [&](const RunSummary& other) {
        const auto found = other.settings.find(setting.first);
        return !other.settings.empty() && (found == other.settings.end() ? "null" : found->second) != setting.second;
      };
      if (!keys.contains(setting.first) && std::ranges::any_of(runs, differs)) keys.insert(setting.first);
    }
  }
  keys.erase("output");
  return keys;
}

// A path beside the run's own folder, as a branch's is, goes without what the two share.
Json describe_settings(const RunSummary& run, const std::set<std::string>& keys) {
  const auto output = run.settings.find("output");
  const std::string beside = output == run.settings.end() ? "" : fs::path(output->second).parent_path() / "";
  Json list = Json::array();
  for (const std::string& key : keys) {
    const auto found = run.settings.find(key);
    const std::string value = found == run.settings.end() || found->second == "null" ? "" : found->second;
    list.push_back(
        {{"name", key}, {"value", value.substr(key == "branch" && value.starts_with(beside) ? beside.size() : 0)}});
  }
  return list;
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
  add_texts(run, result);
  return result;
}

}  // namespace

std::string report_page(const std::vector<RunSummary>& runs) {
  Json list = Json::array();
  const std::set<std::string> keys = differing_settings(runs);
  for (const RunSummary& run : runs) list.emplace_back(describe(run))["settings"] = describe_settings(run, keys);
  std::string page(kTemplate);
  // Without a "<" no name can end the script element that holds it.
  page.replace(page.find(kPlaceOfRuns), kPlaceOfRuns.size(), replace_all(to_text(list), "<", "\\u003c"));
  return page;
}

}  // namespace trainer
