#pragma once

#include <absl/status/statusor.h>
#include <yaml-cpp/node/node.h>

#include <string>

namespace ballast {

// The text's one document, or null if it has none. Errors read "SOURCE:LINE: PROBLEM".
absl::StatusOr<YAML::Node> ParseYaml(const std::string& bytes, const std::string& source);

}  // namespace ballast
