// What the dashboard's scripts fetch, as JSON. It is not part of the API.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>

#include "server/rpc/keyring.h"

namespace ballast {

using Query = std::map<std::string, std::string>;

// The running jobs, the queue in its order, and a page of the rest. Takes `name` and `page`.
absl::StatusOr<std::string> JobsPage(Coordinator& coordinator, const Caller& caller,
                                     const Query& query);

// Takes `page`.
absl::StatusOr<std::string> NodesPage(Coordinator& coordinator, const Caller& caller,
                                      const Query& query);

// These take `job`. Curves take the steps `from` and `to`, and logs the line to go on `after`.
absl::StatusOr<std::string> JobPage(Coordinator& coordinator, const Caller& caller,
                                    const Query& query);
absl::StatusOr<std::string> CurvesPage(Coordinator& coordinator, const Caller& caller,
                                       const Query& query);
absl::StatusOr<std::string> ComparePage(Coordinator& coordinator, const Caller& caller,
                                        const Query& query);
absl::StatusOr<std::string> LogsPage(Coordinator& coordinator, const Caller& caller,
                                     const Query& query);

}  // namespace ballast
