#pragma once

#include <absl/status/statusor.h>

#include "checkpoint/import/found.h"

namespace ballast {

// The format's own limit on a header. It holds for an index too.
inline constexpr int64_t kMaxJsonBytes = 100'000'000;

// Checks that the tensors cover the data exactly.
absl::StatusOr<Found> ReadSafetensors(const Blob& blob);

}  // namespace ballast
