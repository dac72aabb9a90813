#include "server/core/retention.h"

#include "common/proto.h"
#include "server/core/job.h"
#include "server/core/rollbacks.h"
#include "spec/retention.h"

namespace ballast {

void ApplyRetention(JobRecord& job) {
  std::set<int64_t> kept = StepsToKeep(PolicyOf(job), job.checkpoints());
  const int64_t earliest = EarliestRollbackStep(job);
  int64_t fallback = -1;
  for (const v1::Checkpoint& each : job.checkpoints()) {
    if (each.step() <= earliest) fallback = each.step();
  }
  kept.insert(fallback);
  EraseIf(*job.mutable_checkpoints(),
          [&](const v1::Checkpoint& each) { return !kept.contains(each.step()); });
}

}  // namespace ballast
