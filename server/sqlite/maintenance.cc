#include "server/sqlite/maintenance.h"

#include <absl/time/clock.h>

#include "common/status.h"
#include "server/sqlite/spans.h"

namespace ballast {
namespace {

constexpr int64_t kRowsAtOnce = 8192;
constexpr auto kUnsynced = Database::Durability::kProcessDeath;

constexpr char kDeletePoints[] =
    "DELETE FROM points WHERE job = ?1 AND step IN "
    "(SELECT step FROM points WHERE job = ?1 LIMIT ?2)";
constexpr char kDeleteLines[] =
    "DELETE FROM log_lines WHERE sequence IN "
    "(SELECT sequence FROM log_lines WHERE job = ?1 LIMIT ?2)";

absl::Status DeleteInBatches(Database& database, const char* statement, const std::string& job) {
  // The pause lets a thread that waits for the database have it.
  for (bool more = true; more; absl::SleepFor(absl::Milliseconds(1))) {
    RETURN_IF_ERROR(database.Transact(kUnsynced, [&](Transaction& sql) {
      RETURN_IF_ERROR(sql.Run(statement, {job, kRowsAtOnce}));
      more = sql.changes() == kRowsAtOnce;
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

absl::Status Purge(Database& database, const std::string& job) {
  RETURN_IF_ERROR(DeleteInBatches(database, kDeletePoints, job));
  RETURN_IF_ERROR(DeleteInBatches(database, kDeleteLines, job));
  return database.Transact(kUnsynced, [&](Transaction& sql) {
    RETURN_IF_ERROR(sql.Run("DELETE FROM spans WHERE job = ?", {job}));
    RETURN_IF_ERROR(sql.Run("DELETE FROM standings WHERE job = ?", {job}));
    RETURN_IF_ERROR(sql.Run("DELETE FROM log_volumes WHERE job = ?", {job}));
    return sql.Run("DELETE FROM jobs_to_purge WHERE job = ?", {job});
  });
}

absl::Status SummarizeAll(Database& database, const std::string& job) {
  int64_t first = 0;
  int64_t last = 0;
  RETURN_IF_ERROR(database.Query("SELECT min(step), max(step) FROM points WHERE job = ?", {job},
                                 [&](const Row& row) {
                                   first = row.Integer(0);
                                   last = row.Integer(1);
                                   return absl::OkStatus();
                                 }));
  for (; first <= last; first += kRowsAtOnce) {
    RETURN_IF_ERROR(database.Transact(kUnsynced, [&](Transaction& sql) {
      return Summarize(sql, job, first, first + kRowsAtOnce - 1);
    }));
  }
  return database.Transact(kUnsynced, [&](Transaction& sql) {
    return sql.Run("DELETE FROM jobs_to_summarize WHERE job = ?", {job});
  });
}

}  // namespace

absl::Status DeleteOutput(Database& database, const std::string& job, const std::string& line) {
  RETURN_IF_ERROR(DeleteInBatches(database, kDeleteLines, job));
  return database.Transact(kUnsynced, [&](Transaction& sql) {
    RETURN_IF_ERROR(sql.Run("DELETE FROM log_volumes WHERE job = ?", {job}));
    return sql.Run("INSERT INTO log_lines (job, worker, byte_offset, text) VALUES (?, 0, -1, ?)",
                   {job, line});
  });
}

absl::Status MaintainDatabase(Database& database) {
  for (const auto& [query, task] : {std::pair("SELECT job FROM jobs_to_summarize", &SummarizeAll),
                                    std::pair("SELECT job FROM jobs_to_purge", &Purge)}) {
    std::vector<std::string> jobs;
    RETURN_IF_ERROR(database.Query(query, {}, [&](const Row& row) {
      jobs.emplace_back(row.Text(0));
      return absl::OkStatus();
    }));
    for (const std::string& job : jobs) RETURN_IF_ERROR(task(database, job));
  }
  return absl::OkStatus();
}

}  // namespace ballast
