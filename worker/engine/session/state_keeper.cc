#include "worker/engine/session/state_keeper.h"

#include <algorithm>
#include <format>

#include "worker/engine/state/init_from.h"
#include "worker/engine/state/state_copy.h"

namespace ballast {

StateKeeper::StateKeeper(ModelState& state, const ElasticGroup& group, const Device& device,
                         Runtime& runtime, const JobInfo& job, StateAdapter::Facts facts)
    : state_(state),
      group_(group),
      runtime_(runtime),
      job_(job),
      epochs_(facts.epochs),
      adapter_(state, device, facts),
      shape_(ShapeOf(state)),
      checkpoints_(runtime.Start(adapter_, *this)) {}

bool StateKeeper::Settle(const std::vector<Claim>& claims) {
  const Claim& mine = claims[group_.generation().rank];
  const auto best = std::ranges::max_element(claims, {}, &Claim::Version);
  if (best->dataset_size != mine.dataset_size || best->shape != mine.shape) {
    throw std::runtime_error(std::format(
        "its model or its data ({} samples) differs from its peers' ({} samples). Every node needs "
        "the same program and data",
        mine.dataset_size, best->dataset_size));
  }

  const bool cold = best->holding != Holding::kJobState;
  const auto source = static_cast<int>(best - claims.begin());
  // At a fresh start all take one worker's state, in case the model is not fully seeded.
  const bool behind = cold ? group_.generation().rank != source : mine.Version() < best->Version();
  if (cold || behind) holding_ = Holding::kNothing;
  if (!cold || !checkpoints_->RestoreNewest()) {
    if (best->holding == Holding::kNothing) {
      throw Orphaned("no worker has a whole state, so all must start afresh");
    }
    if (cold && !behind) TakeFirstWeights();
    if (!behind) holding_ = Holding::kJobState;
    const bool level = std::ranges::min(claims, {}, &Claim::Version).Version() == best->Version();
    if (claims.size() > 1 && (cold || !level)) CopyFrom(source, behind);
  }
  holding_ = Holding::kJobState;
  state_.changing = false;
  return cold;
}

void StateKeeper::Interrupt() {
  checkpoints_->AwaitCopy();
  if (state_.changing) holding_ = Holding::kNothing;
  adapter_.AbandonLoad();
}

std::vector<std::string> StateKeeper::Gather(const std::string& mine) {
  return group_.all().GatherBytes(mine);
}

void StateKeeper::CopyFirstWorkersState() {
  state_.changing = group_.generation().rank != 0;
  CopyFrom(0, /*receive=*/state_.changing);
  state_.changing = false;
}

bool StateKeeper::deterministic() const {
  return group_.settings().deterministic && !met_nondeterminism_;
}

void StateKeeper::CopyFrom(int source, bool receive) {
  CopyState(group_.all(), source, receive, state_,
            [this] { runtime_.SetActivity("copying the state", job_.startup_seconds); });
}

void StateKeeper::TakeFirstWeights() {
  const std::unique_ptr<WeightsFile> file = runtime_.OpenInitFrom();
  if (file == nullptr) return;
  InitFrom(*file, group_.settings(), epochs_, state_,
           [this] { runtime_.SetActivity("reading init_from", job_.startup_seconds); });
  runtime_.Notify(EventKind::kRestore,
                  "init_from " + file->source().path + ": " + c10::Join("; ", file->notes()));
}

}  // namespace ballast
