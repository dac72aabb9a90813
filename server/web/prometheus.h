#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "server/coordinator/coordinator.h"

namespace ballast {

// The cluster and its running jobs, in Prometheus' text format.
absl::StatusOr<std::string> PrometheusText(Coordinator& coordinator);

}  // namespace ballast
