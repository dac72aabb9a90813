#pragma once

#include <algorithm>
#include <cstdint>

namespace ballast {

// The half-open range [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// Cuts `total` things into `parts` contiguous ranges. The first ones get one more, if need be.
constexpr Range SplitRange(int64_t total, int64_t parts, int64_t index) {
  const auto start = [&](int64_t i) { return (i * (total / parts)) + std::min(i, total % parts); };
  return {start(index), start(index + 1)};
}

}  // namespace ballast
