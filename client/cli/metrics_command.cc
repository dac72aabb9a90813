#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include <format>
#include <iostream>
#include <set>

#include "client/cli/commands.h"
#include "client/cli/job_reader.h"
#include "client/cli/output.h"
#include "common/files.h"
#include "common/proto.h"
#include "common/tensorboard.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

std::set<std::string> NamesIn(const v1::ListMetricsResponse& metrics) {
  std::set<std::string> names;
  for (const v1::Point& point : metrics.points()) {
    for (const auto& [name, value] : point.values()) names.insert(name);
  }
  return names;
}

// A spreadsheet runs a cell that begins with one of these, even in quotes, but not after a '.
std::string CsvText(const std::string& text) {
  std::string cell = absl::StrReplaceAll(Printable(text), {{"\n", " "}, {"\t", " "}});
  const size_t first = cell.find_first_not_of(' ');
  if (first != std::string::npos && absl::StrContains("=+-@", cell[first])) cell.insert(0, "'");
  if (cell.find_first_of(",;\"") == std::string::npos) return cell;
  return "\"" + absl::StrReplaceAll(cell, {{"\"", "\"\""}}) + "\"";
}

void PrintCsv(const v1::ListMetricsResponse& metrics) {
  const std::set<std::string> names = NamesIn(metrics);
  std::cout << "step,time,workers";
  for (const std::string& name : names) std::cout << ',' << CsvText(name);
  std::cout << '\n';
  for (const v1::Point& point : metrics.points()) {
    std::string line = absl::StrCat(
        point.step(), ",",
        absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", FromTimestamp(point.time()), absl::UTCTimeZone()),
        ",", point.workers());
    for (const std::string& name : names) {
      const auto value = point.values().find(name);
      line += value == point.values().end() ? "," : std::format(",{}", value->second);
    }
    std::cout << line << '\n';
  }
}

void PrintTable(const v1::ListMetricsResponse& metrics) {
  const std::set<std::string> names = NamesIn(metrics);
  std::vector<std::string> headings = {"STEP", "TIME", "WORKERS"};
  headings.insert(headings.end(), names.begin(), names.end());
  Table table(headings);
  for (const v1::Point& point : metrics.points()) {
    std::vector<Cell> row = {absl::StrCat(point.step()), TimeText(point.time()),
                             absl::StrCat(point.workers())};
    for (const std::string& name : names) {
      row.emplace_back(point.values().contains(name) ? absl::StrCat(point.values().at(name)) : "-");
    }
    table.Add(std::move(row));
  }
  table.Print();
}

// One name for every export, so that the next one replaces this.
absl::Status WriteEventFile(const v1::ListMetricsResponse& metrics,
                            const std::filesystem::path& folder) {
  std::string bytes = tensorboard::Header();
  for (const v1::Point& point : metrics.points()) bytes += tensorboard::Scalars(point);
  RETURN_IF_ERROR(MakeFolders(folder));
  RETURN_IF_ERROR(WriteFileAtomically(folder / "events.out.tfevents.0.ballast", bytes));
  Say(absl::StrCat("wrote ", Count(metrics.points_size(), "step"), " to ", folder.string()));
  return absl::OkStatus();
}

}  // namespace

absl::Status Metrics(const Arguments& arguments) {
  ASSIGN_OR_RETURN(JobReader reader, JobReader::Open(arguments));
  ASSIGN_OR_RETURN(const auto metrics, reader.Metrics());
  if (!arguments.tensorboard.empty()) return WriteEventFile(metrics, arguments.tensorboard);
  if (arguments.json) return PrintJson(metrics);
  arguments.csv ? PrintCsv(metrics) : PrintTable(metrics);
  return absl::OkStatus();
}

}  // namespace ballast::cli
