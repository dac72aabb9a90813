#include "server/sqlite/telemetry.h"

#include <absl/strings/strip.h>

#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

constexpr char kSelectStanding[] = "SELECT standing FROM standings WHERE job = ?";

// An evaluation adds values to a step that already has a point, with its time.
absl::Status MergePoint(Transaction& transaction, const std::string& job, const v1::Point& point) {
  v1::Point merged = point;
  RETURN_IF_ERROR(transaction.Query("SELECT point FROM points WHERE job = ? AND step = ?",
                                    {job, point.step()},
                                    [&](const Row& row) { return row.Parse(0, merged); }));
  for (const auto& [name, value] : point.values()) (*merged.mutable_values())[name] = value;
  return transaction.Run("REPLACE INTO points VALUES (?, ?, ?)", {job, point.step(), &merged});
}

absl::Status AppendChunk(Transaction& transaction, const v1::LogChunk& chunk) {
  const std::string_view data = chunk.data();
  for (size_t start = 0; start < data.size();) {
    const size_t end = std::min(data.find('\n', start), data.size());
    const std::string text = ValidUtf8(absl::StripSuffix(data.substr(start, end - start), "\r"));
    RETURN_IF_ERROR(transaction.Run(
        "INSERT OR IGNORE INTO log_lines (job, worker, byte_offset, text) VALUES (?, ?, ?, ?)",
        {chunk.key().job_id(), chunk.key().worker(), chunk.offset() + static_cast<int64_t>(start),
         text}));
    start = end + 1;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> Telemetry::Record(const v1::ReportWorkerRequest& report) {
  const std::string& job = report.key().job_id();
  v1::Standing standing;
  RETURN_IF_ERROR(database_.Transact(Database::Durability::kProcessDeath, [&](Transaction& sql) {
    RETURN_IF_ERROR(
        sql.Query(kSelectStanding, {job}, [&](const Row& row) { return row.Parse(0, standing); }));
    if (report.has_rewound_to()) {
      RETURN_IF_ERROR(
          sql.Run("DELETE FROM points WHERE job = ? AND step > ?", {job, report.rewound_to()}));
    }
    for (const v1::Point& point : report.points()) RETURN_IF_ERROR(MergePoint(sql, job, point));
    if (!report.has_standing() ||
        (!report.has_rewound_to() && report.standing().step() < standing.step())) {
      return absl::OkStatus();
    }
    standing = report.standing();
    return sql.Run("REPLACE INTO standings VALUES (?, ?)", {job, &standing});
  }));
  return standing.step();
}

absl::StatusOr<v1::Standing> Telemetry::Standing(const std::string& job) {
  v1::Standing standing;
  RETURN_IF_ERROR(database_.Query(kSelectStanding, {job},
                                  [&](const Row& row) { return row.Parse(0, standing); }));
  return standing;
}

absl::StatusOr<std::vector<v1::Point>> Telemetry::Points(const std::string& job, int64_t after_step,
                                                         int limit) {
  std::vector<v1::Point> points;
  RETURN_IF_ERROR(
      database_.Query("SELECT point FROM points WHERE job = ? AND step > ? ORDER BY step LIMIT ?",
                      {job, after_step, limit},
                      [&](const Row& row) { return row.Parse(0, points.emplace_back()); }));
  return points;
}

absl::Status Telemetry::AppendLogs(const v1::AppendLogsRequest& request) {
  return database_.Transact(Database::Durability::kProcessDeath, [&](Transaction& transaction) {
    for (const v1::LogChunk& chunk : request.chunks()) {
      RETURN_IF_ERROR(AppendChunk(transaction, chunk));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<v1::LogLine>> Telemetry::Logs(const std::string& job,
                                                         std::optional<int> worker, int64_t after,
                                                         int limit) {
  std::vector<v1::LogLine> lines;
  RETURN_IF_ERROR(database_.Query(
      "SELECT sequence, worker, text FROM log_lines INDEXED BY log_lines_by_job "
      "WHERE job = ?1 AND sequence > ?2 AND (NOT ?3 OR worker = ?4) ORDER BY sequence LIMIT ?5",
      {job, after, worker ? 1 : 0, worker.value_or(0), limit}, [&](const Row& row) {
        v1::LogLine& line = lines.emplace_back();
        line.set_sequence(row.Integer(0));
        line.set_worker(static_cast<int>(row.Integer(1)));
        line.set_text(row.Text(2));
        return absl::OkStatus();
      }));
  return lines;
}

}  // namespace ballast
