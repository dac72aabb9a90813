#include "server/sqlite/telemetry.h"

#include "common/status.h"

namespace ballast {
namespace {

constexpr char kSelectProgress[] = "SELECT standing FROM standings WHERE job = ?";

// An evaluation adds values to a step that already has a point, with its time. Leaves in `point`
// the values that are new.
absl::Status MergePoint(Transaction& sql, const std::string& job, v1::Point& point) {
  v1::Point merged = point;
  RETURN_IF_ERROR(sql.Query("SELECT point FROM points WHERE job = ? AND step = ?",
                            {job, point.step()}, [&](const Row& row) {
                              RETURN_IF_ERROR(row.Parse(0, merged));
                              const auto before = merged.values();
                              for (const auto& [name, value] : point.values()) {
                                (*merged.mutable_values())[name] = value;
                              }
                              for (const auto& old : before)
                                point.mutable_values()->erase(old.first);
                              return absl::OkStatus();
                            }));
  return sql.Run("REPLACE INTO points VALUES (?, ?, ?)", {job, point.step(), &merged});
}

absl::Status StorePoints(Transaction& sql, const v1::ReportWorkerRequest& report,
                         Telemetry::OnNews on_news) {
  const std::string& job = report.key().job_id();
  if (report.has_rewound_to()) {
    RETURN_IF_ERROR(
        sql.Run("DELETE FROM points WHERE job = ? AND step > ?", {job, report.rewound_to()}));
    RETURN_IF_ERROR(TruncateSpans(sql, job, report.rewound_to()));
  }
  std::vector<v1::Point> news(report.points().begin(), report.points().end());
  for (v1::Point& point : news) RETURN_IF_ERROR(MergePoint(sql, job, point));
  on_news(news);
  if (news.empty()) return absl::OkStatus();
  const auto [first, last] = std::ranges::minmax_element(news, {}, &v1::Point::step);
  return Summarize(sql, job, first->step(), last->step());
}

}  // namespace

absl::StatusOr<int64_t> Telemetry::Record(const v1::ReportWorkerRequest& report, OnNews on_news) {
  const std::string& job = report.key().job_id();
  v1::Standing progress;
  if (report.points().empty() && !report.has_rewound_to() && !report.has_standing()) {
    ASSIGN_OR_RETURN(progress, Progress(job));
    return progress.step();
  }
  RETURN_IF_ERROR(database_.Transact(Database::Durability::kProcessDeath, [&](Transaction& sql) {
    RETURN_IF_ERROR(
        sql.Query(kSelectProgress, {job}, [&](const Row& row) { return row.Parse(0, progress); }));
    RETURN_IF_ERROR(StorePoints(sql, report, on_news));
    if (!report.has_standing() ||
        (!report.has_rewound_to() && report.standing().step() < progress.step())) {
      return absl::OkStatus();
    }
    progress = report.standing();
    return sql.Run("REPLACE INTO standings VALUES (?, ?)", {job, &progress});
  }));
  return progress.step();
}

absl::StatusOr<v1::Standing> Telemetry::Progress(const std::string& job) {
  v1::Standing progress;
  RETURN_IF_ERROR(database_.Query(kSelectProgress, {job},
                                  [&](const Row& row) { return row.Parse(0, progress); }));
  return progress;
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

}  // namespace ballast
