#pragma once

#include <deque>
#include <optional>
#include <string>

#include "ballast/v1/checkpoint.pb.h"
#include "ballast/v1/worker_service.pb.h"

namespace ballast {

// What a worker has yet to tell the coordinator. Not thread-safe.
//
// Every worker has every step's metrics. Only the leader sends them as it goes, but the others keep
// theirs until the coordinator has the step, so that none is lost with the leader.
class Outbox {
 public:
  // Past `capacity` bytes of points, the oldest are dropped, and a notice says which.
  explicit Outbox(size_t capacity = 256 << 20) : capacity_(capacity) {}

  void set_leader(bool leader) { leader_ = leader; }

  void Add(v1::Notice notice);
  void Add(const v1::Point& point);
  void set_progress(v1::Standing progress) { progress_ = std::move(progress); }

  // The job has gone back to `progress`.
  void Rewind(v1::Standing progress);

  // Has the points that are kept sent once, leader or not.
  void Flush();

  // Whether something is waiting that should not wait for the next heartbeat.
  bool urgent() const { return !notices_.empty() || rewound_to_ || flush_through_ >= first_point_; }

  // A report is a heartbeat too, so it stays small however much is waiting.
  void Fill(v1::ReportWorkerRequest& report, bool with_points = true);

  // Drops what the last Fill put in `report`, and what the response makes needless.
  void Acknowledge(const v1::ReportWorkerRequest& report, const v1::ReportWorkerResponse& response);

  // Sets the manifest's `unsent_points` and `first_unsent_step`.
  void CopyUnsent(v1::Manifest& manifest) const;

 private:
  struct StoredPoint {
    int64_t step;
    std::string bytes;
  };

  struct Gap {
    int64_t first;
    int64_t last;
  };

  void DropPoint();

  const size_t capacity_;
  bool leader_ = false;
  std::deque<v1::Notice> notices_;
  int64_t notices_made_ = 0;
  std::optional<int64_t> rewound_to_;
  v1::Standing progress_;
  // Points are numbered as they are added.
  std::deque<StoredPoint> points_;
  size_t bytes_ = 0;
  int64_t first_point_ = 0;
  int64_t flush_through_ = -1;
  int64_t filled_through_ = -1;
  // The steps that were dropped for lack of room, until a report gets through.
  std::optional<Gap> gap_;
  // The progress in the last response says nothing of points that were added after a rewind.
  bool rewound_since_fill_ = false;
};

// For the job's events.
std::string DescribeLostMetrics(int64_t first_step, int64_t last_step);

}  // namespace ballast
