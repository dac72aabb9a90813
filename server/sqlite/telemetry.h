#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "ballast/v1/worker_service.pb.h"
#include "server/sqlite/database.h"

namespace ballast {

// Metrics and logs. No decision depends on them, so they bypass the core and are not synced.
class Telemetry {
 public:
  explicit Telemetry(Database& database) : database_(database) {}

  // Stores the report's points and standing, and returns the step that the job now stands at.
  absl::StatusOr<int64_t> Record(const v1::ReportWorkerRequest& report);

  // Empty for a job that has not reported.
  absl::StatusOr<v1::Standing> Standing(const std::string& job);

  absl::StatusOr<std::vector<v1::Point>> Points(const std::string& job, int64_t after_step,
                                                int limit);

  absl::Status AppendLogs(const v1::AppendLogsRequest& request);

  absl::StatusOr<std::vector<v1::LogLine>> Logs(const std::string& job, std::optional<int> worker,
                                                int64_t after, int limit);

 private:
  Database& database_;
};

}  // namespace ballast
