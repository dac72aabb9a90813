#pragma once

#include <absl/status/statusor.h>
#include <nlohmann/json_fwd.hpp>

#include <string_view>

namespace ballast {

// For text from outside. Refuses deep nesting, and a key that the outermost object has twice.
absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text);

}  // namespace ballast
