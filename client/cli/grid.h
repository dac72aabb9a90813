// `ballast submit --grid`: a job for each combination of some lists of values.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "client/job_file.h"

namespace ballast::cli {

// A name and a value for each list. The name is a {placeholder} in the command, or else a field.
using GridPoint = std::vector<std::pair<std::string, std::string>>;

// Each of `lists` is "NAME=A,B,C", and the last varies fastest. With none there is one empty point.
absl::StatusOr<std::vector<GridPoint>> ExpandGrid(const std::vector<std::string>& lists);

// The file's spec with the point's values, which are added to its name too.
absl::StatusOr<v1::JobSpec> SpecAt(const GridPoint& point, JobFile& file);

}  // namespace ballast::cli
