#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "ballast/v1/worker_service.pb.h"
#include "server/sqlite/spans.h"

namespace ballast {

// Metrics. Like logs, no decision depends on them, so they bypass the core and are not synced.
class Telemetry {
 public:
  // Is given the values that were not stored before. The calls are in the order of storing.
  using OnNews = absl::FunctionRef<void(const std::vector<v1::Point>&)>;

  explicit Telemetry(Database& database) : database_(database) {}

  // Stores the report's points and progress, and returns the step that the job now stands at.
  absl::StatusOr<int64_t> Record(
      const v1::ReportWorkerRequest& report, OnNews on_news = [](const std::vector<v1::Point>&) {});

  // Empty for a job that has not reported.
  absl::StatusOr<v1::Standing> Progress(const std::string& job);

  absl::StatusOr<std::vector<v1::Point>> Points(const std::string& job, int64_t after_step,
                                                int limit);

  absl::StatusOr<std::vector<Span>> Spans(const std::string& job, int64_t first, int64_t last,
                                          int count) {
    return ReadSpans(database_, job, first, last, count);
  }

 private:
  Database& database_;
};

}  // namespace ballast
