#include "server/core/retention.h"

#include <cmath>

#include "common/proto.h"
#include "server/core/rollbacks.h"
#include "spec/defaults.h"

namespace ballast {

void ApplyRetention(JobRecord& job) {
  const v1::CheckpointPolicy& policy = job.spec().checkpoint();
  std::set<int64_t> kept;
  std::vector<std::pair<double, int64_t>> ranking;
  int newer = job.checkpoints_size();
  const int64_t earliest = EarliestRollbackStep(job);
  int64_t fallback = -1;
  for (const v1::Checkpoint& each : job.checkpoints()) {
    if (--newer < CheckpointsToKeep(job.spec()) ||
        (policy.has_keep_every_steps() && each.step() % policy.keep_every_steps() == 0)) {
      kept.insert(each.step());
    }
    if (each.step() <= earliest) fallback = each.step();
    if (policy.has_keep_best() && each.has_score() && std::isfinite(each.score())) {
      const double sign = BestOf(policy.keep_best()) == v1::BEST_LOWEST ? 1 : -1;
      ranking.emplace_back(sign * each.score(), each.step());
    }
  }
  kept.insert(fallback);
  std::ranges::sort(ranking);
  ranking.resize(std::min<size_t>(ranking.size(), std::max(1, policy.keep_best().count())));
  for (const auto& [score, step] : ranking) kept.insert(step);
  EraseIf(*job.mutable_checkpoints(),
          [&](const v1::Checkpoint& each) { return !kept.contains(each.step()); });
}

}  // namespace ballast
