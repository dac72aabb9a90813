#include "server/sqlite/journal.h"

#include "common/status.h"

namespace ballast {

absl::StatusOr<Change> Journal::Load() {
  Change change;
  RETURN_IF_ERROR(database_.Query("SELECT id, record FROM jobs", {}, [&](const Row& row) {
    return row.Parse(1, change.jobs[std::string(row.Text(0))]);
  }));
  RETURN_IF_ERROR(database_.Query("SELECT name, record FROM nodes", {}, [&](const Row& row) {
    return row.Parse(1, change.nodes[std::string(row.Text(0))]);
  }));
  RETURN_IF_ERROR(database_.Query("SELECT name, record FROM tokens", {}, [&](const Row& row) {
    return row.Parse(1, change.tokens[std::string(row.Text(0))]);
  }));
  return change;
}

absl::Status Journal::Commit(const Change& change) {
  if (!change.durable()) return absl::OkStatus();
  return database_.Transact(Database::Durability::kPowerCut, [&](Transaction& transaction) {
    for (const auto& [id, job] : change.jobs) {
      RETURN_IF_ERROR(transaction.Run("REPLACE INTO jobs VALUES (?, ?)", {id, &job}));
    }
    for (const auto& [name, node] : change.nodes) {
      RETURN_IF_ERROR(transaction.Run("REPLACE INTO nodes VALUES (?, ?)", {name, &node}));
    }
    for (const auto& [name, token] : change.tokens) {
      RETURN_IF_ERROR(transaction.Run("REPLACE INTO tokens VALUES (?, ?)", {name, &token}));
    }
    for (const std::string& id : change.deleted_jobs) {
      RETURN_IF_ERROR(transaction.Run("DELETE FROM jobs WHERE id = ?", {id}));
      RETURN_IF_ERROR(transaction.Run("DELETE FROM events WHERE job = ?", {id}));
      RETURN_IF_ERROR(transaction.Run("REPLACE INTO jobs_to_purge VALUES (?)", {id}));
    }
    for (const std::string& name : change.forgotten_nodes) {
      RETURN_IF_ERROR(transaction.Run("DELETE FROM nodes WHERE name = ?", {name}));
    }
    for (const auto& [job, event] : change.events) {
      RETURN_IF_ERROR(
          transaction.Run("INSERT INTO events (job, event) VALUES (?, ?)", {job, &event}));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<v1::Event>> Journal::Events(const std::string& job, int64_t after,
                                                       int limit) {
  return Select(
      "SELECT sequence, event FROM events WHERE job = ? AND sequence > ? ORDER BY sequence LIMIT ?",
      {job, after, limit});
}

absl::StatusOr<std::vector<v1::Event>> Journal::NewestEvents(const std::string& job, int limit) {
  return Select("SELECT sequence, event FROM events WHERE job = ? ORDER BY sequence DESC LIMIT ?",
                {job, limit});
}

absl::StatusOr<std::vector<v1::Event>> Journal::Select(
    const char* sql, std::initializer_list<Transaction::Value> values) {
  std::vector<v1::Event> events;
  RETURN_IF_ERROR(database_.Query(sql, values, [&](const Row& row) {
    RETURN_IF_ERROR(row.Parse(1, events.emplace_back()));
    events.back().set_sequence(row.Integer(0));
    return absl::OkStatus();
  }));
  return events;
}

}  // namespace ballast
