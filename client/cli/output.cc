#include "client/cli/output.h"

#include <absl/strings/cord.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <cmath>
#include <iostream>

#include "client/cli/commands.h"
#include "common/proto.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

constexpr char kUsagePayload[] = "ballast/usage";

size_t Width(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

absl::Status AsUsageError(absl::Status status) {
  status.SetPayload(kUsagePayload, absl::Cord());
  return status;
}

bool IsUsageError(const absl::Status& status) {
  return status.GetPayload(kUsagePayload).has_value();
}

void Print(std::string_view line) { std::cout << Printable(line) << '\n'; }

absl::Status PrintJson(const google::protobuf::Message& message) {
  std::cout << ToJson(message);
  return absl::OkStatus();
}

void Say(std::string_view line) { std::cerr << Printable(line) + "\n"; }

void Table::Add(std::vector<std::string> row) {
  for (std::string& cell : row) {
    cell = absl::StrReplaceAll(Printable(cell), {{"\n", " "}, {"\t", " "}});
  }
  rows_.push_back(std::move(row));
}

void Table::Print() const {
  std::vector<size_t> widths;
  for (const auto& row : rows_) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i]));
  }
  for (const auto& row : rows_) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppend(&line, row[i], std::string(widths[i] - Width(row[i]) + 2, ' '));
    }
    std::cout << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

std::string TimeText(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", FromTimestamp(time), absl::LocalTimeZone());
}

std::string AgeText(const google::protobuf::Timestamp& time) {
  return HumanDuration(absl::Now() - FromTimestamp(time)) + " ago";
}

std::string StepText(const v1::Job& job) {
  if (job.total_steps() == 0) return absl::StrCat(job.step());
  return absl::StrCat(job.step(), "/", job.total_steps());
}

std::string MetricsText(const google::protobuf::Map<std::string, double>& metrics) {
  return absl::StrJoin(std::map(metrics.begin(), metrics.end()), "  ",
                       [](std::string* out, const auto& metric) {
                         // Counts are shown whole.
                         const int digits = metric.second == std::floor(metric.second) ? 12 : 4;
                         absl::StrAppendFormat(out, "%s %.*g", metric.first, digits, metric.second);
                       });
}

}  // namespace ballast::cli
