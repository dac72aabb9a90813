#include "worker/runtime/keep_policy.h"

#include <algorithm>
#include <cmath>

#include "spec/defaults.h"

namespace ballast {

std::optional<double> ScoreOf(const v1::CheckpointPolicy& policy, const v1::Progress& progress) {
  const std::string& metric = policy.keep_best().metric();
  const auto found = progress.metrics().find(metric);
  if (found == progress.metrics().end() || (metric.starts_with("eval_") && !progress.evaluated())) {
    return std::nullopt;
  }
  return found->second;
}

bool KeepPolicy::IsMilestone(int64_t step) const {
  return step > 0 && policy_.has_keep_every_steps() && step % policy_.keep_every_steps() == 0;
}

bool KeepPolicy::MustSave(const v1::Progress& progress, bool is_due) const {
  const int64_t step = progress.step();
  if (IsMilestone(step) && std::ranges::count(saved_, step, &v1::Checkpoint::step) == 0)
    return true;
  const std::optional<double> score = ScoreOf(policy_, progress);
  if (!score || !std::isfinite(*score) || !(is_due || progress.evaluated())) return false;
  const bool lowest = BestOf(policy_.keep_best()) == v1::BEST_LOWEST;
  int as_good = 0;
  for (const v1::Checkpoint& each : saved_) {
    if (each.step() > step || !each.has_score() || !std::isfinite(each.score())) continue;
    if (each.step() == step) return false;
    if (lowest ? each.score() <= *score : each.score() >= *score) ++as_good;
  }
  return as_good < std::max(1, policy_.keep_best().count());
}

void KeepPolicy::Saved(const v1::Progress& progress) {
  std::erase_if(saved_, [&](const v1::Checkpoint& each) { return each.step() == progress.step(); });
  v1::Checkpoint& checkpoint = saved_.emplace_back();
  checkpoint.set_step(progress.step());
  if (const std::optional<double> score = ScoreOf(policy_, progress)) checkpoint.set_score(*score);
}

}  // namespace ballast
