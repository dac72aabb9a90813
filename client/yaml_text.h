#pragma once

#include <absl/status/statusor.h>
#include <yaml-cpp/node/node.h>

#include <string>

namespace ballast {

// The text's one document, or null if it has none. Errors read "SOURCE:LINE: PROBLEM".
absl::StatusOr<YAML::Node> ParseYaml(const std::string& bytes, const std::string& source);

// If reading the text has failed, and it has a tab, a no-break space or a Markdown fence where YAML
// cannot, names that. The reader's own error would be about a map or a field, on some other line.
absl::Status ExplainFailedRead(absl::Status status, const std::string& bytes,
                               const std::string& source);

}  // namespace ballast
