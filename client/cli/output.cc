#include "client/cli/output.h"

#include <absl/strings/cord.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <unistd.h>

#include <clocale>
#include <cmath>
#include <cwchar>
#include <iostream>

#include "client/cli/commands.h"
#include "common/get_env.h"
#include "common/proto.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

constexpr char kExitStatusPayload[] = "ballast/exit-status";

// In a terminal's columns, of which a Chinese character takes two and an accent none.
size_t Width(std::string_view text) {
  static const locale_t kUtf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t usual = uselocale(kUtf8);
  size_t width = 0;
  for (std::mbstate_t state{}; !text.empty();) {
    wchar_t letter = 0;
    const size_t size = std::mbrtowc(&letter, text.data(), text.size(), &state);
    const bool known = size > 0 && size <= text.size();
    width += known ? std::max(0, wcwidth(letter)) : 1;
    text.remove_prefix(known ? size : 1);
  }
  uselocale(usual);
  return width;
}

std::string Styled(const Cell& cell) {
  static const bool kColoured = IsTerminal(STDOUT_FILENO) && GetEnv("NO_COLOR").empty();
  if (!kColoured || cell.style == Style::kPlain) return cell.text;
  return absl::StrFormat("\x1b[%dm%s\x1b[0m", static_cast<int>(cell.style), cell.text);
}

}  // namespace

absl::Status WithExitStatus(absl::Status status, int exit_status) {
  status.SetPayload(kExitStatusPayload, absl::Cord(std::to_string(exit_status)));
  return status;
}

int ExitStatusOf(const absl::Status& status) {
  return std::stoi(std::string(status.GetPayload(kExitStatusPayload).value_or(absl::Cord("1"))));
}

void Print(std::string_view line) { std::cout << Printable(line) << '\n'; }

absl::Status PrintJson(const google::protobuf::Message& message) {
  std::cout << ToJson(message);
  return absl::OkStatus();
}

void Say(std::string_view line) { std::cerr << Printable(line) + "\n"; }

bool IsTerminal(int descriptor) { return isatty(descriptor) != 0 && GetEnv("TERM") != "dumb"; }

std::string_view FitToWidth(std::string_view text, size_t columns) {
  size_t end = 0;
  for (size_t width = 0, next = 1; next <= text.size(); ++next) {
    if (next < text.size() && (text[next] & 0xc0) == 0x80) continue;
    width += Width(text.substr(end, next - end));
    if (width > columns) break;
    end = next;
  }
  return text.substr(0, end);
}

Table::Table(const std::vector<std::string>& headings) {
  std::vector<Cell> row;
  row.reserve(headings.size());
  for (const std::string& heading : headings) row.emplace_back(heading, Style::kBold);
  Add(std::move(row));
}

void Table::Add(std::vector<Cell> row) {
  for (Cell& cell : row) {
    cell.text = absl::StrReplaceAll(Printable(cell.text), {{"\n", " "}, {"\t", " "}});
  }
  rows_.push_back(std::move(row));
}

std::string Table::Text() const {
  std::vector<size_t> widths;
  for (const auto& row : rows_) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i].text));
  }
  std::string text;
  for (const auto& row : rows_) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppend(&line, Styled(row[i]), std::string(widths[i] - Width(row[i].text) + 2, ' '));
    }
    absl::StrAppend(&text, line.substr(0, line.find_last_not_of(' ') + 1), "\n");
  }
  return text;
}

void Table::Print() const { std::cout << Text(); }

Cell StateCell(v1::JobState state, std::string_view more) {
  const std::map<v1::JobState, Style> styles = {{v1::JOB_STATE_QUEUED, Style::kYellow},
                                                {v1::JOB_STATE_RUNNING, Style::kCyan},
                                                {v1::JOB_STATE_SUCCEEDED, Style::kGreen},
                                                {v1::JOB_STATE_FAILED, Style::kRed}};
  return {absl::StrCat(ShortName(state), more),
          styles.contains(state) ? styles.at(state) : Style::kFaint};
}

std::string TimeText(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", FromTimestamp(time), absl::LocalTimeZone());
}

std::string AgeText(const google::protobuf::Timestamp& time) {
  return HumanDuration(absl::Now() - FromTimestamp(time)) + " ago";
}

std::string LogText(const v1::LogLine& line) {
  return absl::StrCat("[", line.has_rank() ? line.rank() : line.worker(), "] ", line.text());
}

std::string StepText(const v1::Job& job) {
  if (job.total_steps() == 0) return absl::StrCat(job.step());
  return absl::StrCat(job.step(), "/", job.total_steps());
}

std::string NumberText(double number) {
  return absl::StrFormat("%.*g", number == std::floor(number) ? 12 : 4, number);
}

std::string MetricsText(const google::protobuf::Map<std::string, double>& metrics) {
  return absl::StrJoin(std::map(metrics.begin(), metrics.end()), "  ",
                       [](std::string* out, const auto& metric) {
                         absl::StrAppend(out, metric.first, " ", NumberText(metric.second));
                       });
}

}  // namespace ballast::cli
