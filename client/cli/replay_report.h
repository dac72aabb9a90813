#pragma once

#include <absl/status/statusor.h>

#include <filesystem>

#include "ballast/v1/history.pb.h"

namespace ballast::cli {

// What a replay's worker has left: its report, and its trace of the step.
absl::StatusOr<v1::ReplayReport> ReadReplayReport(const std::filesystem::path& report_file,
                                                  const std::filesystem::path& trace_file);

void PrintReplayReport(const v1::ReplayReport& report);

}  // namespace ballast::cli
