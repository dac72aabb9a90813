#pragma once

#include <cstdint>

namespace ballast {

// How many steps a rollback for a loss spike leaves out, that of the spike among them.
inline constexpr int64_t kStepsLeftOutForSpike = 10;

}  // namespace ballast
