#include "server/core/decide.h"

#include "common/status.h"
#include "server/core/generations.h"
#include "server/core/rules.h"

namespace ballast {

absl::StatusOr<Change> Decide(const Cluster& cluster, const ClusterEvent& event, absl::Time now) {
  Draft draft(cluster, now);
  RETURN_IF_ERROR(std::visit([&](const auto& each) { return Handle(each, draft); }, event));
  for (auto& [id, job] : draft.change().jobs) Reconcile(job, draft);
  return std::move(draft).Finish();
}

}  // namespace ballast
