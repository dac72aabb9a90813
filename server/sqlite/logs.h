#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "ballast/v1/agent_service.pb.h"
#include "ballast/v1/job.pb.h"
#include "server/sqlite/database.h"

namespace ballast {

// Workers' output. A job that has more than `limit` bytes of it loses its oldest lines.
class Logs {
 public:
  Logs(Database& database, int64_t limit) : database_(database), limit_(limit) {}

  // A line that the worker had left unfinished makes way.
  absl::Status Append(const v1::LogChunk& chunk);

  struct Filter {
    std::optional<int> worker;
    std::optional<int> rank;
  };
  absl::StatusOr<std::vector<v1::LogLine>> Lines(const std::string& job, Filter filter,
                                                 int64_t after, int limit);

  absl::StatusOr<std::vector<std::string>> JobsWithOutput();

  // The `after` for which Lines gives the last `count` lines.
  absl::StatusOr<int64_t> StartOfTail(const std::string& job, int count);

 private:
  Database& database_;
  const int64_t limit_;
};

}  // namespace ballast
