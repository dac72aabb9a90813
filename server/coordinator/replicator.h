#pragma once

#include <absl/status/status.h>

#include "ballast/v1/worker_service.pb.h"
#include "server/core/cluster.h"

namespace ballast {

// Keeps what a coordinator stores somewhere else too, so that another can take over. Thread-safe.
class Replicator {
 public:
  virtual ~Replicator() = default;

  // What the coordinator before this one had stored.
  virtual Change Load() const = 0;
  virtual v1::Standing LoadProgress() const = 0;

  // Durable on return. After an error this coordinator may have been replaced, and nothing more is
  // stored.
  virtual absl::Status Commit(const Change& change) = 0;

  // `step` is where the job stands with this report. The second waits until its points are durable.
  virtual void Add(const v1::ReportWorkerRequest& report, int64_t step) = 0;
  virtual absl::Status AwaitDurable() = 0;

  // Durable with the next write.
  virtual void Add(const v1::LogChunk& chunk) = 0;
};

}  // namespace ballast
