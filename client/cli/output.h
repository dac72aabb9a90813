// Printing. Everything goes through Printable, so no job's text can drive the terminal.
#pragma once

#include <absl/status/status.h>
#include <google/protobuf/message.h>

#include <string>
#include <string_view>
#include <vector>

#include "ballast/v1/job.pb.h"

namespace ballast::cli {

// Data, to standard output.
void Print(std::string_view line);
absl::Status PrintJson(const google::protobuf::Message& message);

// Progress and remarks, to standard error.
void Say(std::string_view line);

// Whether the descriptor is a terminal that can move its cursor.
bool IsTerminal(int descriptor);

// As much of the text as takes up to so many of a terminal's columns.
std::string_view FitToWidth(std::string_view text, size_t columns);

// Only a terminal gets these, and not with $NO_COLOR.
enum class Style : uint8_t {
  kPlain = 0,
  kBold = 1,
  kFaint = 2,
  kRed = 31,
  kGreen = 32,
  kYellow = 33,
  kCyan = 36
};

struct Cell {
  template <typename Text>
    requires std::is_constructible_v<std::string, Text>
  Cell(Text&& text, Style style = Style::kPlain)  // NOLINT(google-explicit-constructor)
      : text(std::forward<Text>(text)), style(style) {}

  std::string text;
  Style style;
};

// Rows whose columns line up.
class Table {
 public:
  Table() = default;
  explicit Table(const std::vector<std::string>& headings);

  void Add(std::vector<Cell> row);
  std::string Text() const;
  void Print() const;

 private:
  std::vector<std::vector<Cell>> rows_;
};

// The state's name and `more`, in the state's colour.
Cell StateCell(v1::JobState state, std::string_view more = "");

// Local time, to the second.
std::string TimeText(const google::protobuf::Timestamp& time);

// "12s ago".
std::string AgeText(const google::protobuf::Timestamp& time);

// "[2] text", with the rank that wrote it.
std::string LogText(const v1::LogLine& line);

// "120/500".
std::string StepText(const v1::Job& job);

// To four digits, but counts whole.
std::string NumberText(double number);

// "accuracy 0.91  loss 0.25", by name.
std::string MetricsText(const google::protobuf::Map<std::string, double>& metrics);

}  // namespace ballast::cli
