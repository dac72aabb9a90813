#pragma once

#include <optional>

#include "checkpoint/import/found.h"

namespace ballast {

// The value of a tensor that counts steps. Empty unless it holds one whole number, 0 or more.
absl::StatusOr<std::optional<int64_t>> ReadCounter(const StoredTensor& tensor);

}  // namespace ballast
