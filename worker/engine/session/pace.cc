#include "worker/engine/session/pace.h"

#include <algorithm>
#include <cmath>

namespace ballast {
namespace {

constexpr double kMemorySeconds = 10;
constexpr double kStragglerFactor = 1.5;
constexpr int kStragglerSteps = 30;
constexpr double kStragglerSeconds = 3;

}  // namespace

std::optional<Pace::Straggler> Pace::AddStep(double seconds,
                                             const std::vector<double>& seconds_per_replica) {
  const double kept = std::exp(-seconds / kMemorySeconds);
  steps_ = (steps_ * kept) + 1;
  seconds_ = (seconds_ * kept) + seconds;
  if (seconds_per_replica.size() < 2 || reported_) return std::nullopt;

  std::vector<double> sorted = seconds_per_replica;
  std::ranges::sort(sorted);
  const Straggler slowest{
      static_cast<int>(std::ranges::max_element(seconds_per_replica) - seconds_per_replica.begin()),
      sorted.back() / sorted[(sorted.size() - 1) / 2]};
  if (slowest.factor < kStragglerFactor || slowest.rank != slowest_) {
    slowest_ = slowest.rank;
    slow_steps_ = 0;
    slow_seconds_ = 0;
    return std::nullopt;
  }
  slow_seconds_ += seconds;
  reported_ = ++slow_steps_ >= kStragglerSteps && slow_seconds_ >= kStragglerSeconds;
  return reported_ ? std::optional(slowest) : std::nullopt;
}

}  // namespace ballast
