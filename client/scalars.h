// Single values as people write them in job files. An error completes "FIELD: ".
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ballast {

// 0.001, 1e-3 and 10_000. A comma is refused: 1,000 means two things.
absl::StatusOr<double> ParseNumber(std::string_view text);

// As ParseNumber, if the value is whole: 1e5 is fine.
absl::StatusOr<int64_t> ParseInteger(std::string_view text);

// true, yes and on, or their opposites, in any case.
absl::StatusOr<bool> ParseBoolean(std::string_view text);

// Splits at white space, with a shell's quotes and backslashes. What needs a real shell is refused.
absl::StatusOr<std::vector<std::string>> SplitCommand(std::string_view text);

// Expands "~/" at the start of a word, or of the value in "--flag=~/path".
std::string ExpandHome(std::string word);

}  // namespace ballast
