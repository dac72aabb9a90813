#include "worker/runtime/save_timer.h"

#include <algorithm>

namespace ballast {
namespace {

constexpr absl::Duration kUsualPeriod = absl::Minutes(5);
constexpr absl::Duration kRestAfterFailure = absl::Seconds(30);

}  // namespace

absl::Duration SaveTimer::Period() const {
  if (policy_.has_every_seconds()) return absl::Seconds(policy_.every_seconds());
  // With no policy, often enough to bound the loss and rarely enough to cost under 1%.
  return policy_.has_every_steps() ? absl::InfiniteDuration()
                                   : std::max(kUsualPeriod, 100 * stall_);
}

bool SaveTimer::IsDueAfter(int64_t step, absl::Time now) {
  wanted_ = wanted_ || (policy_.has_every_steps() && step % policy_.every_steps() == 0) ||
            now >= std::min(retry_time_, last_save_ + Period());
  return wanted_;
}

void SaveTimer::Began(absl::Time now) {
  last_save_ = now;
  stall_ = absl::ZeroDuration();
  retry_time_ = absl::InfiniteFuture();
  wanted_ = false;
}

void SaveTimer::Failed(absl::Time now) {
  retry_time_ = std::min(retry_time_, now + kRestAfterFailure);
}

}  // namespace ballast
