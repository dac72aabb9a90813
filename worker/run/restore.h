#pragma once

#include <string>

#include "ballast/v1/checkpoint.pb.h"
#include "worker/device/staging.h"
#include "worker/membership/coordinator_client.h"
#include "worker/train/model_state.h"

namespace ballast {

// The one way in which saved state gets into a worker. Every worker of the group runs it, and
// streams each verified chunk into the tensor that is already on its own device.
class Restorer {
 public:
  Restorer(CoordinatorClient& coordinator, Group& group, Staging& staging, absl::Duration allowance)
      : coordinator_(coordinator), group_(group), staging_(staging), allowance_(allowance) {}

  // All workers end on the same checkpoint: the newest that verifies for all. False if the job has
  // none. Throws PermanentError if none verifies, or if the tensors are not exactly the state's.
  bool RestoreNewest(const v1::Generation& generation, const std::string& folder,
                     ModelState& state);

 private:
  absl::StatusOr<v1::Manifest> Read(const std::string& uri, ModelState& state);
  void Adopt(const v1::Manifest& manifest, const v1::Training& training, ModelState& state);
  absl::Status WorstOfAll(const absl::Status& mine);

  CoordinatorClient& coordinator_;
  Group& group_;
  Staging& staging_;
  absl::Duration allowance_;
};

}  // namespace ballast
