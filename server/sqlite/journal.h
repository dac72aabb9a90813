#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "server/core/cluster.h"
#include "server/sqlite/database.h"

namespace ballast {

// The durable part of the cluster: jobs, nodes, tokens and events.
class Journal {
 public:
  explicit Journal(Database& database) : database_(database) {}

  // The change that takes an empty cluster to the saved one.
  absl::StatusOr<Change> Load();

  // All of the change or none of it, synced before it returns.
  absl::Status Commit(const Change& change);

  absl::StatusOr<std::vector<v1::Event>> Events(const std::string& job, int64_t after, int limit);
  // Newest first.
  absl::StatusOr<std::vector<v1::Event>> NewestEvents(const std::string& job, int limit);

 private:
  absl::StatusOr<std::vector<v1::Event>> Select(const char* sql,
                                                std::initializer_list<Transaction::Value> values);

  Database& database_;
};

}  // namespace ballast
