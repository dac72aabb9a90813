#include "worker/runtime/outbox.h"

#include <algorithm>

namespace ballast {
namespace {

constexpr int64_t kMostPointsPerReport = 2000;
// Bounds the memory that a long absence of the coordinator takes.
constexpr size_t kMostPointsKept = 200'000;
constexpr size_t kMostNoticesKept = 1000;

}  // namespace

void Outbox::Add(v1::Notice notice) {
  if (notices_.size() == kMostNoticesKept) return;
  notice.set_number(++notices_made_);
  notices_.push_back(std::move(notice));
}

void Outbox::Add(v1::Point point, v1::Standing standing) {
  if (points_.size() == kMostPointsKept) DropPoint();
  points_.push_back(std::move(point));
  standing_ = std::move(standing);
}

void Outbox::Rewind(v1::Standing standing) {
  while (!points_.empty()) DropPoint();
  if (leader_) rewound_to_ = standing.step();
  standing_ = std::move(standing);
  rewound_since_fill_ = true;
}

void Outbox::Flush() { flush_through_ = first_point_ + std::ssize(points_) - 1; }

void Outbox::Fill(v1::ReportWorkerRequest& report) {
  report.mutable_notices()->Assign(notices_.begin(), notices_.end());
  if (rewound_to_) report.set_rewound_to(*rewound_to_);
  const bool send = leader_ || flush_through_ >= first_point_;
  const int64_t count = send ? std::min(std::ssize(points_), kMostPointsPerReport) : 0;
  report.mutable_points()->Assign(points_.begin(), points_.begin() + count);
  if (count == std::ssize(points_) && (count > 0 || rewound_to_)) {
    *report.mutable_standing() = standing_;
  }
  if (count == kMostPointsPerReport) Flush();
  filled_through_ = first_point_ + count - 1;
  rewound_since_fill_ = false;
}

void Outbox::Acknowledge(const v1::ReportWorkerRequest& report,
                         const v1::ReportWorkerResponse& response) {
  notices_.erase(notices_.begin(), notices_.begin() + report.notices_size());
  if (rewound_since_fill_) return;
  rewound_to_.reset();
  while (first_point_ <= filled_through_) DropPoint();
  if (leader_ || flush_through_ >= first_point_) return;
  while (!points_.empty() && points_.front().step() < response.recorded_step()) DropPoint();
}

void Outbox::DropPoint() {
  points_.pop_front();
  ++first_point_;
}

}  // namespace ballast
