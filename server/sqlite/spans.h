// Summaries of a job's steps at several widths, from which a curve of any length is drawn by
// reading a few thousand rows. They keep each metric's extremes, so thinning hides no spike.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>
#include <vector>

#include "ballast/record/v1/record.pb.h"
#include "server/sqlite/database.h"

namespace ballast {

using record::v1::Span;

// The one or two points that stand for them on a curve, by step.
std::map<int64_t, double> PointsOf(const Span::Extremes& extremes);

// `later` begins after `span` does.
void Extend(Span& span, const Span& later);

// Makes the summaries agree with the points from step `first` to step `last`.
absl::Status Summarize(Transaction& sql, const std::string& job, int64_t first, int64_t last);

// The same, once all points after `step` have been deleted.
absl::Status TruncateSpans(Transaction& sql, const std::string& job, int64_t step);

// About `count` spans or fewer, in order, which cover the steps from `first` to `last`.
absl::StatusOr<std::vector<Span>> ReadSpans(Database& database, const std::string& job,
                                            int64_t first, int64_t last, int count);

}  // namespace ballast
