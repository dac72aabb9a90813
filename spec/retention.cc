#include "spec/retention.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <vector>

#include "spec/defaults.h"

namespace ballast {
namespace {

std::vector<const v1::Checkpoint*> RankByScore(const v1::CheckpointPolicy& policy,
                                               const CheckpointList& all) {
  std::vector<const v1::Checkpoint*> ranking;
  for (const v1::Checkpoint& each : all) {
    if (policy.has_keep_best() && each.has_score() && std::isfinite(each.score())) {
      ranking.push_back(&each);
    }
  }
  const double sign = BestOf(policy.keep_best()) == v1::BEST_LOWEST ? 1 : -1;
  std::ranges::stable_sort(ranking, {},
                           [sign](const v1::Checkpoint* each) { return sign * each->score(); });
  return ranking;
}

}  // namespace

const v1::Checkpoint* BestCheckpoint(const v1::CheckpointPolicy& policy,
                                     const CheckpointList& all) {
  const std::vector<const v1::Checkpoint*> ranking = RankByScore(policy, all);
  return ranking.empty() ? nullptr : ranking[0];
}

v1::Best BestOf(const std::string& metric,
                const google::protobuf::RepeatedPtrField<v1::Job>& jobs) {
  for (const v1::Job& job : jobs) {
    const v1::KeepBest& policy = job.checkpoint().keep_best();
    if (policy.metric() == metric) return BestOf(policy);
  }
  v1::KeepBest by_name;
  by_name.set_metric(metric);
  return BestOf(by_name);
}

std::set<int64_t> StepsToKeep(const v1::CheckpointPolicy& policy, const CheckpointList& all) {
  std::set<int64_t> kept;
  int newer = all.size();
  for (const v1::Checkpoint& each : all) {
    if (--newer < CheckpointsToKeep(policy) ||
        (policy.has_keep_every_steps() && each.step() % policy.keep_every_steps() == 0)) {
      kept.insert(each.step());
    }
  }
  const int count = std::max(1, policy.keep_best().count());
  for (const v1::Checkpoint* each : RankByScore(policy, all) | std::views::take(count)) {
    kept.insert(each->step());
  }
  return kept;
}

}  // namespace ballast
