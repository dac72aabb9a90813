#pragma once

#include <optional>
#include <vector>

namespace ballast {

// How fast one generation goes, and whether one worker steadily holds up the rest.
class Pace {
 public:
  struct Straggler {
    int rank = 0;
    // Its time for a replica over that of the others' median.
    double factor = 0;
  };

  // `seconds_per_replica` is by rank. Returns a straggler once, when it has been one for long
  // enough.
  std::optional<Straggler> AddStep(double seconds, const std::vector<double>& seconds_per_replica);

  // Over the last few seconds. 0 before the first step.
  double steps_per_second() const { return seconds_ > 0 ? steps_ / seconds_ : 0; }

 private:
  double steps_ = 0;
  double seconds_ = 0;
  int slowest_ = -1;
  int slow_steps_ = 0;
  double slow_seconds_ = 0;
  bool reported_ = false;
};

}  // namespace ballast
