#pragma once

#include <absl/time/clock.h>

#include "ballast/v1/spec.pb.h"

namespace ballast {

// When this worker would like a checkpoint. A wish stands until a save begins.
class SaveTimer {
 public:
  SaveTimer(v1::CheckpointPolicy policy, absl::Time now)
      : policy_(std::move(policy)), last_save_(now) {}

  bool IsDueAfter(int64_t step, absl::Time now);
  void Insist() { wanted_ = true; }

  void Began(absl::Time now);
  // The last save has held up training for this much longer.
  void Stalled(absl::Duration time) { stall_ += time; }

  // Gives a failing store some rest before the next try.
  void Failed(absl::Time now);

 private:
  absl::Duration Period() const;

  v1::CheckpointPolicy policy_;
  absl::Time last_save_;
  absl::Duration stall_;
  absl::Time retry_time_ = absl::InfiniteFuture();
  bool wanted_ = false;
};

}  // namespace ballast
