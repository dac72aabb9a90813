#include "server/sqlite/spans.h"

#include <array>
#include <cmath>

#include "common/status.h"

namespace ballast {
namespace {

// Steps per span. A width of 1 is the points themselves.
constexpr std::array<int64_t, 5> kWidths = {1, 32, 1 << 10, 1 << 15, 1 << 20};
constexpr int64_t kMostRowsRead = 8192;

Span::Extremes ExtremesOf(double value, int64_t step) {
  Span::Extremes extremes;
  extremes.set_min(value);
  extremes.set_max(value);
  extremes.set_min_step(step);
  extremes.set_max_step(step);
  return extremes;
}

void Widen(Span::Extremes& extremes, const Span::Extremes& other) {
  if (other.min() < extremes.min()) {
    extremes.set_min(other.min());
    extremes.set_min_step(other.min_step());
  }
  if (other.max() > extremes.max()) {
    extremes.set_max(other.max());
    extremes.set_max_step(other.max_step());
  }
}

Span SpanOf(const v1::Point& point) {
  Span span;
  span.set_first_step(point.step());
  span.set_last_step(point.step());
  *span.mutable_workers() = ExtremesOf(point.workers(), point.step());
  for (const auto& [name, value] : point.values()) {
    if (std::isfinite(value)) {
      (*span.mutable_values())[name] = ExtremesOf(value, point.step());
    } else {
      (*span.mutable_not_finite())[name] = point.step();
    }
  }
  *span.mutable_seconds() = point.seconds();
  span.set_timed_steps(point.has_seconds() ? 1 : 0);
  if (point.audited()) span.set_audited_step(point.step());
  return span;
}

// Reads the rows of one width that begin in [first, last], and joins them into spans of `joined`
// steps. `Source` is a Database or a Transaction.
template <typename Source>
absl::StatusOr<std::vector<Span>> Join(Source& source, const std::string& job, int64_t width,
                                       int64_t first, int64_t last, int64_t joined) {
  std::vector<Span> spans;
  const auto add = [&](const Row& row) {
    Span next;
    v1::Point point;
    RETURN_IF_ERROR(width == 1 ? row.Parse(0, point) : row.Parse(0, next));
    if (width == 1) next = SpanOf(point);
    if (spans.empty() || spans.back().first_step() / joined != next.first_step() / joined) {
      spans.push_back(std::move(next));
    } else {
      Extend(spans.back(), next);
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(source.Query(
      width == 1
          ? "SELECT point FROM points WHERE job = ?1 AND step BETWEEN ?3 AND ?4 ORDER BY step"
          : "SELECT span FROM spans WHERE job = ?1 AND width = ?2 AND first_step BETWEEN ?3 "
            "AND ?4 ORDER BY first_step",
      {job, width, first, last}, add));
  return spans;
}

}  // namespace

std::map<int64_t, double> PointsOf(const Span::Extremes& extremes) {
  return {{extremes.min_step(), extremes.min()}, {extremes.max_step(), extremes.max()}};
}

void Extend(Span& span, const Span& later) {
  span.set_last_step(later.last_step());
  Widen(*span.mutable_workers(), later.workers());
  for (const auto& [name, extremes] : later.values()) {
    Widen(span.mutable_values()->try_emplace(name, extremes).first->second, extremes);
  }
  span.mutable_not_finite()->insert(later.not_finite().begin(), later.not_finite().end());
  v1::StepTime& sum = *span.mutable_seconds();
  sum.set_data(sum.data() + later.seconds().data());
  sum.set_compute(sum.compute() + later.seconds().compute());
  sum.set_waiting(sum.waiting() + later.seconds().waiting());
  sum.set_saving(sum.saving() + later.seconds().saving());
  span.set_timed_steps(span.timed_steps() + later.timed_steps());
  span.set_audited_step(std::max(span.audited_step(), later.audited_step()));
}

absl::Status Summarize(Transaction& sql, const std::string& job, int64_t first, int64_t last) {
  for (size_t level = 1; level < kWidths.size(); ++level) {
    const int64_t width = kWidths[level];
    ASSIGN_OR_RETURN(const std::vector<Span> spans,
                     Join(sql, job, kWidths[level - 1], first / width * width,
                          (last / width * width) + width - 1, width));
    for (const Span& span : spans) {
      RETURN_IF_ERROR(sql.Run("REPLACE INTO spans VALUES (?, ?, ?, ?)",
                              {job, width, span.first_step() / width * width, &span}));
    }
  }
  return absl::OkStatus();
}

absl::Status TruncateSpans(Transaction& sql, const std::string& job, int64_t step) {
  for (const int64_t width : kWidths) {
    RETURN_IF_ERROR(sql.Run("DELETE FROM spans WHERE job = ? AND width = ? AND first_step >= ?",
                            {job, width, step / width * width}));
  }
  return Summarize(sql, job, step, step);
}

absl::StatusOr<std::vector<Span>> ReadSpans(Database& database, const std::string& job,
                                            int64_t first, int64_t last, int count) {
  const int64_t steps = std::max<int64_t>(1, last - first + 1);
  const int64_t wanted = (steps + count - 1) / count;
  int64_t width = 1;
  for (const int64_t wider : kWidths) {
    if (wider <= wanted || steps / width > kMostRowsRead) width = wider;
  }
  return Join(database, job, width, first / width * width, last,
              (wanted + width - 1) / width * width);
}

}  // namespace ballast
