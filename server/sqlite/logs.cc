#include "server/sqlite/logs.h"

#include "common/log_lines.h"
#include "common/status.h"

namespace ballast {
namespace {

// About what a row and its indexes take, so that empty lines count too.
constexpr int64_t kBytesPerLine = 64;

// Returns by how many bytes the job's output has grown.
absl::StatusOr<int64_t> Insert(Transaction& sql, const v1::LogChunk& chunk) {
  const std::string& job = chunk.key().job_id();
  int64_t added = 0;
  RETURN_IF_ERROR(
      sql.Query("DELETE FROM log_lines WHERE job = ?1 AND worker = ?2 AND unfinished AND "
                "byte_offset = (SELECT max(byte_offset) FROM log_lines WHERE job = ?1 AND "
                "worker = ?2) RETURNING octet_length(text)",
                {job, chunk.key().worker()}, [&](const Row& row) {
                  added -= row.Integer(0) + kBytesPerLine;
                  return absl::OkStatus();
                }));
  for (const auto& [offset, line] : SplitLines(chunk)) {
    RETURN_IF_ERROR(sql.Run(
        "INSERT OR IGNORE INTO log_lines (job, worker, byte_offset, text, rank, unfinished) "
        "VALUES (?, ?, ?, ?, ?, ?)",
        {job, line.worker(), offset, line.text(), line.rank(), line.unfinished() ? 1 : 0}));
    added += sql.changes() * (std::ssize(line.text()) + kBytesPerLine);
  }
  return added;
}

}  // namespace

absl::Status Logs::Append(const v1::LogChunk& chunk) {
  const std::string& job = chunk.key().job_id();
  return database_.Transact(Database::Durability::kProcessDeath, [&](Transaction& sql) {
    ASSIGN_OR_RETURN(int64_t volume, Insert(sql, chunk));
    RETURN_IF_ERROR(
        sql.Query("SELECT bytes FROM log_volumes WHERE job = ?", {job}, [&](const Row& row) {
          volume += row.Integer(0);
          return absl::OkStatus();
        }));
    while (volume > limit_) {
      RETURN_IF_ERROR(
          sql.Query("DELETE FROM log_lines WHERE sequence = (SELECT min(sequence) FROM log_lines "
                    "WHERE job = ?) "
                    "RETURNING octet_length(text)",
                    {job}, [&](const Row& row) {
                      volume -= row.Integer(0) + kBytesPerLine;
                      return absl::OkStatus();
                    }));
      if (sql.changes() == 0) volume = 0;
    }
    return sql.Run("REPLACE INTO log_volumes VALUES (?, ?)", {job, volume});
  });
}

absl::StatusOr<std::vector<v1::LogLine>> Logs::Lines(const std::string& job, Filter filter,
                                                     int64_t after, int limit) {
  std::vector<v1::LogLine> lines;
  RETURN_IF_ERROR(database_.Query(
      "SELECT sequence, worker, text, coalesce(rank, worker), unfinished FROM log_lines "
      "INDEXED BY log_lines_by_job WHERE job = ?1 AND sequence > ?2 AND (NOT ?3 OR worker = ?4) "
      "AND (NOT ?5 OR coalesce(rank, worker) = ?6) ORDER BY sequence LIMIT ?7",
      {job, after, filter.worker ? 1 : 0, filter.worker.value_or(0), filter.rank ? 1 : 0,
       filter.rank.value_or(0), limit},
      [&](const Row& row) {
        v1::LogLine& line = lines.emplace_back();
        line.set_sequence(row.Integer(0));
        line.set_worker(static_cast<int>(row.Integer(1)));
        line.set_text(row.Text(2));
        line.set_rank(static_cast<int>(row.Integer(3)));
        line.set_unfinished(row.Integer(4) != 0);
        return absl::OkStatus();
      }));
  return lines;
}

absl::StatusOr<std::vector<std::string>> Logs::JobsWithOutput() {
  std::vector<std::string> jobs;
  RETURN_IF_ERROR(database_.Query("SELECT job FROM log_volumes", {}, [&](const Row& row) {
    jobs.emplace_back(row.Text(0));
    return absl::OkStatus();
  }));
  return jobs;
}

absl::StatusOr<int64_t> Logs::StartOfTail(const std::string& job, int count) {
  int64_t after = 0;
  RETURN_IF_ERROR(database_.Query(
      "SELECT sequence FROM log_lines WHERE job = ? ORDER BY sequence DESC LIMIT 1 OFFSET ?",
      {job, count}, [&](const Row& row) {
        after = row.Integer(0);
        return absl::OkStatus();
      }));
  return after;
}

}  // namespace ballast
