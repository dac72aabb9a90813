#include "worker/runtime/outbox.h"

#include <algorithm>
#include <format>
#include <ranges>

namespace ballast {
namespace {

// For the points of one report, or of one manifest.
constexpr size_t kBatchBytes = 256 << 10;
constexpr int64_t kMostNoticesPerReport = 64;
constexpr size_t kMostNoticesKept = 1000;

// How many of the points make a batch. It has at least one.
template <typename Points>
int64_t BatchSize(const Points& points) {
  int64_t count = 0;
  size_t bytes = 0;
  for (const auto& point : points) {
    if (bytes >= kBatchBytes) break;
    bytes += point.bytes.size();
    ++count;
  }
  return count;
}

template <typename Points>
void ParseAll(const Points& points, google::protobuf::RepeatedPtrField<v1::Point>& into) {
  for (const auto& point : points) std::ignore = into.Add()->ParseFromString(point.bytes);
}

}  // namespace

std::string DescribeLostMetrics(int64_t first_step, int64_t last_step) {
  return std::format("the metrics of steps {} to {} were lost while the coordinator was away",
                     first_step, last_step);
}

void Outbox::Add(v1::Notice notice) {
  const bool changes_status = notice.kind() == v1::EVENT_KIND_SAME_BITS_ENDED ||
                              notice.has_missed_checkpoint() || notice.has_rollback();
  if (notices_.size() >= kMostNoticesKept && !changes_status) return;
  notice.set_number(++notices_made_);
  notices_.push_back(std::move(notice));
}

void Outbox::Add(const v1::Point& point) {
  bytes_ += points_.emplace_back(point.step(), point.SerializeAsString()).bytes.size();
  for (; bytes_ > capacity_; DropPoint()) {
    const int64_t step = points_.front().step;
    gap_ = {gap_ ? gap_->first : step, step};
  }
}

void Outbox::Rewind(v1::Standing progress) {
  while (!points_.empty()) DropPoint();
  gap_.reset();
  if (leader_) rewound_to_ = progress.step();
  progress_ = std::move(progress);
  rewound_since_fill_ = true;
}

void Outbox::Flush() { flush_through_ = first_point_ + std::ssize(points_) - 1; }

void Outbox::Fill(v1::ReportWorkerRequest& report, bool with_points) {
  report.mutable_notices()->Assign(
      notices_.begin(), notices_.begin() + std::min(std::ssize(notices_), kMostNoticesPerReport));
  if (rewound_to_) report.set_rewound_to(*rewound_to_);
  const bool send = leader_ || flush_through_ >= first_point_;
  const int64_t count = send && with_points ? BatchSize(points_) : 0;
  ParseAll(points_ | std::views::take(count), *report.mutable_points());
  if (count == std::ssize(points_) && (count > 0 || rewound_to_)) {
    *report.mutable_standing() = progress_;
  }
  if (send && count < std::ssize(points_)) Flush();
  filled_through_ = first_point_ + count - 1;
  rewound_since_fill_ = false;
}

void Outbox::Acknowledge(const v1::ReportWorkerRequest& report,
                         const v1::ReportWorkerResponse& response) {
  notices_.erase(notices_.begin(), notices_.begin() + report.notices_size());
  if (const std::optional<Gap> gap = std::exchange(gap_, std::nullopt); gap && leader_) {
    v1::Notice notice;
    notice.set_kind(v1::EVENT_KIND_WARNING);
    notice.set_message(DescribeLostMetrics(gap->first, gap->last));
    Add(std::move(notice));
  }
  if (rewound_since_fill_) return;
  rewound_to_.reset();
  while (first_point_ <= filled_through_) DropPoint();
  if (leader_ || flush_through_ >= first_point_) return;
  while (!points_.empty() && points_.front().step < response.recorded_step()) DropPoint();
}

void Outbox::CopyUnsent(v1::Manifest& manifest) const {
  const int64_t left_out = std::ssize(points_) - BatchSize(points_ | std::views::reverse);
  ParseAll(points_ | std::views::drop(left_out), *manifest.mutable_unsent_points());
  if (left_out > 0) manifest.set_first_unsent_step(points_.front().step);
  if (gap_) manifest.set_first_unsent_step(gap_->first);
}

void Outbox::DropPoint() {
  bytes_ -= points_.front().bytes.size();
  points_.pop_front();
  ++first_point_;
}

}  // namespace ballast
