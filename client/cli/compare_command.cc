// ballast compare.

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "client/cli/chart.h"
#include "client/cli/job_reader.h"
#include "client/cli/output.h"
#include "common/contains.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

using Metric = v1::Comparison::Metric;

// Longer values would push the table's columns apart, so they are listed below it.
constexpr size_t kWidestCell = 32;

template <typename Items, typename MakeCell>
void AddRow(Table& table, Cell heading, const Items& items, MakeCell make_cell) {
  std::vector<Cell> row = {std::move(heading)};
  for (const auto& each : items) row.push_back(make_cell(each));
  table.Add(std::move(row));
}

void AddExtremes(Table& table, const Metric& metric, bool lowest) {
  const auto extreme = [&](const v1::Comparison::Summary& each) {
    return lowest ? each.lowest() : each.highest();
  };
  std::optional<double> winner;
  for (const v1::Comparison::Summary& each : metric.values()) {
    const double value = extreme(each).value();
    if (each.has_lowest() && (!winner || (value < *winner) == lowest)) winner = value;
  }
  if (!winner) return;
  const bool is_best = metric.best() != v1::BEST_UNSPECIFIED;
  const std::string end = lowest ? " lowest" : " highest";
  AddRow(table, metric.name() + (is_best ? " best" : end), metric.values(), [&](const auto& each) {
    if (!each.has_lowest()) return Cell("-");
    const v1::Comparison::Extreme own = extreme(each);
    return Cell(absl::StrCat(NumberText(own.value()), " at ", own.step()),
                is_best && own.value() == winner ? Style::kGreen : Style::kPlain);
  });
}

bool IsWide(const v1::Comparison::Setting& setting) {
  return std::ranges::any_of(setting.values(),
                             [](const std::string& value) { return value.size() > kWidestCell; });
}

void PrintTable(const v1::Comparison& comparison) {
  Table table;
  int index = 0;
  AddRow(table, "", comparison.jobs(), [&](const v1::Job& job) {
    return Cell(absl::StrFormat("%c: %s", MarkOf(index++), job.name()), Style::kBold);
  });
  AddRow(table, "id", comparison.jobs(), [](const v1::Job& job) { return job.id(); });
  AddRow(table, "state", comparison.jobs(),
         [](const v1::Job& job) { return StateCell(job.state()); });
  AddRow(table, "step", comparison.jobs(), StepText);
  for (const v1::Comparison::Setting& setting : comparison.settings()) {
    if (IsWide(setting)) continue;
    AddRow(table, setting.name(), setting.values(),
           [](const std::string& value) { return value.empty() ? "-" : value; });
  }
  for (const Metric& metric : comparison.metrics()) {
    if (metric.best() != v1::BEST_HIGHEST) AddExtremes(table, metric, /*lowest=*/true);
    if (metric.best() != v1::BEST_LOWEST) AddExtremes(table, metric, /*lowest=*/false);
    AddRow(table, metric.name() + " last", metric.values(),
           [](const auto& each) { return each.has_last() ? NumberText(each.last()) : "-"; });
  }
  table.Print();
}

void PrintWideSettings(const v1::Comparison& comparison) {
  for (const v1::Comparison::Setting& setting : comparison.settings()) {
    if (!IsWide(setting)) continue;
    Print("\n" + setting.name());
    Table table;
    for (int i = 0; i < setting.values_size(); ++i) {
      const std::string& value = setting.values(i);
      table.Add({absl::StrFormat("  %c:", MarkOf(i)), value.empty() ? "-" : value});
    }
    table.Print();
  }
}

absl::Status CheckIsKnown(const std::string& name, const v1::Comparison& comparison) {
  std::vector<std::string> names;
  for (const Metric& metric : comparison.metrics()) names.push_back(metric.name());
  if (Contains(names, name)) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("--metric: none of these jobs has ", name, ". They have ",
                                          names.empty() ? "none yet" : absl::StrJoin(names, ", ")));
}

}  // namespace

absl::Status Compare(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto cluster, ClusterReader::Open());
  ASSIGN_OR_RETURN(const auto ids, FindJobs(cluster->client(), arguments.jobs));
  v1::CompareJobsRequest request;
  request.mutable_jobs()->Assign(ids.begin(), ids.end());
  request.set_curve_metric(ValidUtf8(arguments.metric));
  ASSIGN_OR_RETURN(const v1::Comparison comparison, cluster->client().Compare(request));
  if (!arguments.metric.empty()) RETURN_IF_ERROR(CheckIsKnown(arguments.metric, comparison));
  if (arguments.json) return PrintJson(comparison);
  PrintTable(comparison);
  PrintWideSettings(comparison);
  const std::vector<std::string> chart = DrawChart(comparison.curves());
  if (!chart.empty()) Print("\n" + comparison.curve_metric());
  for (const std::string& line : chart) Print(line);
  return absl::OkStatus();
}

}  // namespace ballast::cli
