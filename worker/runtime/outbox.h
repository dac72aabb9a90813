#pragma once

#include <deque>
#include <optional>

#include "ballast/v1/worker_service.pb.h"

namespace ballast {

// What a worker has yet to tell the coordinator. Not thread-safe.
//
// Every worker has every step's metrics. Only the leader sends them as it goes, but the others keep
// theirs until the coordinator has the step, so that none is lost with the leader.
class Outbox {
 public:
  void set_leader(bool leader) { leader_ = leader; }

  void Add(v1::Notice notice);
  void Add(v1::Point point, v1::Standing standing);

  // The job has gone back to `standing`.
  void Rewind(v1::Standing standing);

  // Has the points that are kept sent once, leader or not.
  void Flush();

  // Whether something is waiting that should not wait for the next heartbeat.
  bool urgent() const { return !notices_.empty() || rewound_to_ || flush_through_ >= first_point_; }

  void Fill(v1::ReportWorkerRequest& report);

  // Drops what the last Fill put in `report`, and what the response makes needless.
  void Acknowledge(const v1::ReportWorkerRequest& report, const v1::ReportWorkerResponse& response);

 private:
  void DropPoint();

  bool leader_ = false;
  std::deque<v1::Notice> notices_;
  int64_t notices_made_ = 0;
  std::optional<int64_t> rewound_to_;
  v1::Standing standing_;
  // Points are numbered as they are added.
  std::deque<v1::Point> points_;
  int64_t first_point_ = 0;
  int64_t flush_through_ = -1;
  int64_t filled_through_ = -1;
  // The standing in the last response says nothing of points that were added after a rewind.
  bool rewound_since_fill_ = false;
};

}  // namespace ballast
