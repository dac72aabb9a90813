#pragma once

#include <cstdint>
#include <functional>

namespace ballast {

// Told, one call at a time, how far a long read or write has come.
using ByteProgress = std::function<void(int64_t done, int64_t total)>;

}  // namespace ballast
