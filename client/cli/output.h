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

// Rows whose columns line up.
class Table {
 public:
  void Add(std::vector<std::string> row);
  void Print() const;

 private:
  std::vector<std::vector<std::string>> rows_;
};

// Local time, to the second.
std::string TimeText(const google::protobuf::Timestamp& time);

// "12s ago".
std::string AgeText(const google::protobuf::Timestamp& time);

// "120/500".
std::string StepText(const v1::Job& job);

// "accuracy 0.91  loss 0.25", by name.
std::string MetricsText(const google::protobuf::Map<std::string, double>& metrics);

}  // namespace ballast::cli
