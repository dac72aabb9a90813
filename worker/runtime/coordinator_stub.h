#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "ballast/v1/worker_service.pb.h"

namespace ballast {

// The calls of worker_service.proto, one attempt each. Thread-safe.
class CoordinatorStub {
 public:
  virtual ~CoordinatorStub() = default;

  virtual absl::StatusOr<v1::JoinResponse> Join(const v1::JoinRequest& request) = 0;
  virtual absl::StatusOr<v1::ReportWorkerResponse> Report(
      const v1::ReportWorkerRequest& report) = 0;
  virtual absl::StatusOr<v1::PollDirectiveResponse> Poll(
      const v1::PollDirectiveRequest& request) = 0;
  virtual absl::StatusOr<v1::CommitCheckpointResponse> Commit(
      const v1::CommitCheckpointRequest& request) = 0;
  virtual absl::StatusOr<v1::RendezvousResponse> Rendezvous(
      const v1::RendezvousRequest& request) = 0;
};

std::unique_ptr<CoordinatorStub> DialCoordinator(std::string address, std::string token);

}  // namespace ballast
