#pragma once

#include <optional>
#include <string>

#include "ballast/v1/checkpoint.pb.h"
#include "worker/interface/checkpoints.h"
#include "worker/interface/training_state.h"
#include "worker/runtime/coordinator_client.h"

namespace ballast {

// The one way in which saved state gets into a worker. Every worker of the group runs it, and
// streams each verified chunk into the tensor that is already on its own device.
class Restorer {
 public:
  Restorer(CoordinatorClient& coordinator, const Membership& membership, TrainingState& state,
           Peers& peers, absl::Duration allowance)
      : coordinator_(coordinator),
        membership_(membership),
        state_(state),
        peers_(peers),
        allowance_(allowance) {}

  // See Checkpoints. The manifest's `unsent_points` are those that the coordinator may still lack.
  std::optional<v1::Manifest> RestoreNewest(const std::string& folder);

 private:
  std::vector<std::string> AgreeOnCandidates(const std::string& folder);
  absl::StatusOr<v1::Manifest> Read(const std::string& uri);
  void Adopt(const v1::Manifest& manifest);
  void CompareSettings(const v1::Manifest& unrecorded);
  absl::Status WorstOfAll(const absl::Status& mine);

  CoordinatorClient& coordinator_;
  const Membership& membership_;
  TrainingState& state_;
  Peers& peers_;
  absl::Duration allowance_;
};

}  // namespace ballast
