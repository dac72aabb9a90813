#include "worker/runtime/replay_check.h"

#include <algorithm>
#include <fstream>

#include "common/points.h"

namespace ballast {

void ReplayCheck::SetPlatform(const std::string& platform) {
  report_.set_platform(platform);
  report_.set_step(replay_.start().step());
  Write();
}

std::string ReplayCheck::Add(const v1::Point& point) {
  if (!point.has_seconds()) return "";  // It is an evaluation.
  report_.set_step(point.step());
  std::string news;
  const auto& points = replay_.points();
  const auto original = std::ranges::lower_bound(points, point.step(), {}, &v1::Point::step);
  if (!report_.has_first_differing_step() && original != points.end() &&
      original->step() == point.step()) {
    report_.set_difference(FingerprintsDiffer(*original, point)
                               ? "it began with other parameters"
                               : DifferenceInValues(*original, point));
    if (report_.difference().empty()) {
      report_.set_steps_matched(report_.steps_matched() + 1);
    } else {
      report_.set_first_differing_step(point.step());
      news = absl::StrCat("step ", point.step(), " differs from the run's: ", report_.difference());
    }
  }
  Write();
  return news;
}

void ReplayCheck::SetCheckpoint(const v1::Checkpoint& checkpoint) {
  *report_.mutable_checkpoint() = checkpoint;
  Write();
}

// The process may end at any time, as when the step that is being debugged raises.
void ReplayCheck::Write() const {
  std::ofstream(replay_.report_file(), std::ios::binary) << report_.SerializeAsString();
}

}  // namespace ballast
