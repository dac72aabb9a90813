#include "worker/engine/session/state_keeper.h"

#include <algorithm>
#include <format>

#include "common/contains.h"
#include "worker/engine/state/init_from.h"

namespace ballast {

StateKeeper::StateKeeper(ModelState& state, const ElasticGroup& group, const Device& device,
                         Runtime& runtime, const JobInfo& job, StateAdapter::Facts facts)
    : state_(state),
      group_(group),
      device_(device),
      runtime_(runtime),
      job_(job),
      epochs_(facts.epochs),
      shards_(state, group.generation()),
      adapter_(state, shards_, device, facts),
      shape_(ShapeOf(state)),
      checkpoints_(runtime.Start(adapter_, *this)) {}

bool StateKeeper::Survey(const std::vector<Claim>& claims) {
  if (!IsSharded(claims) || shards_.Survey(group_.all(), holds_job_state())) return true;
  holding_ = Holding::kNothing;
  const Generation& generation = group_.generation();
  const std::string news =
      "every copy of a part of the sharded state was lost, so the job goes back to its last "
      "checkpoint";
  if (generation.rank == 0) runtime_.Notify(EventKind::kWarning, news);
  // There may be too few of them to restore it, and there is nothing to save.
  if (generation.suspended) throw Orphaned(news);
  if (claims[generation.rank].position.call != kBoundary) throw ShardsLost(news);
  return false;
}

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
  const bool sharded = group_.settings().sharding == Sharding::kOptimizer;
  if (cold || behind) holding_ = Holding::kNothing;
  if (!cold || !checkpoints_->RestoreNewest()) {
    // The shards of a start are each worker's own, so nobody can mend those.
    if ((sharded && cold ? mine : *best).holding == Holding::kNothing) {
      throw Orphaned("no worker has a whole state, so all must start afresh");
    }
    const bool level = std::ranges::min(claims, {}, &Claim::Version).Version() == best->Version();
    sharded ? SettleSharded(source, cold, behind, level) : SettleWhole(source, cold, behind, level);
  }
  holding_ = Holding::kJobState;
  state_.changing = false;
  told_fewest_workers_ = false;
  if (!sharded) return cold;

  // In a step, shards are only dropped, as when sharding has just been turned on for want of
  // memory. Those that only save leave them where they are, because they may be too few for more.
  const Generation& generation = group_.generation();
  const bool may_move = mine.position.call == kBoundary &&
                        (!generation.suspended || !generation.handing_over.empty());
  if (may_move || !IsSharded(claims)) {
    Reshard();
  } else {
    shards_.Survey(group_.all(), /*count=*/true);
  }
  return cold;
}

void StateKeeper::SettleWhole(int source, bool cold, bool behind, bool level) {
  if (cold && !behind) {
    state_.StartShards();
    TakeFirstWeights(/*tell=*/true);
  }
  if (!behind) holding_ = Holding::kJobState;
  if (group_.generation().size() > 1 && (cold || !level)) CopyFrom(source, behind, CopyScope::kAll);
}

void StateKeeper::SettleSharded(int source, bool cold, bool behind, bool level) {
  if (cold) {
    state_.StartShards(shards_.AbsentAtStart());
  } else if (behind) {
    state_.DropAllShards();
  }
  if (group_.generation().size() > 1 && (cold || !level)) {
    CopyFrom(source, behind, CopyScope::kCommon);
  }
  if (!cold) return;
  state_.ResetAverage();
  // Each reads the file, because none has room for all that it may hold.
  TakeFirstWeights(/*tell=*/!behind);
}

void StateKeeper::Reshard() {
  runtime_.SetActivity("moving shards", job_.startup_seconds);
  shards_.Reshard(group_.all(),
                  [this] { runtime_.SetActivity("moving shards", job_.startup_seconds); });
  if (group_.generation().rank == 0 && shards_.may_share_a_node() &&
      !std::exchange(told_of_shared_node_, true)) {
    runtime_.Notify(EventKind::kWarning,
                    "one node has nearly all workers, so it may hold every copy of a shard. Losing "
                    "that node would take the job back to its last checkpoint");
  }
}

void StateKeeper::TendShards(bool after_step) {
  if (!shards_.active()) return;
  if (!shards_.is_balanced()) Reshard();
  // Only a step shows what an optimizer keeps.
  if (!after_step || state_.progress.skipped_in_a_row > 0 ||
      std::exchange(told_fewest_workers_, true)) {
    return;
  }
  ListShards();
  if (const int64_t capacity = device_.Capacity(); capacity > 0) {
    runtime_.ReportFewestWorkers(shards_.FewestWorkers(capacity - device_.Memory().current));
  }
}

void StateKeeper::Interrupt() {
  checkpoints_->AwaitCopy();
  adapter_.AbandonLoad();
  if (!state_.changing) return;
  holding_ = Holding::kNothing;
  state_.DropAllShards();  // Half an update may have filled the device.
}

std::vector<std::string> StateKeeper::Gather(const std::string& mine) {
  return group_.all().GatherBytes(mine);
}

void StateKeeper::CopyFirstWorkersState() {
  state_.changing = group_.generation().rank != 0;
  CopyFrom(0, /*receive=*/state_.changing, shards_.active() ? CopyScope::kCommon : CopyScope::kAll);
  state_.changing = false;
  if (!shards_.active()) return;
  shards_.DropSecondCopies();
  Reshard();
  ListShards();
}

bool StateKeeper::Repair(const std::vector<Outvoted>& tensors) {
  state_.changing = std::ranges::any_of(tensors, [this](const Outvoted& each) {
    return Contains(each.receivers, group_.generation().rank);
  });
  const bool is_accident = repairer_.Repair(
      tensors, group_.is_main(), group_.all(), state_,
      [this] { runtime_.SetActivity("repairing the state", job_.startup_seconds); });
  state_.changing = false;
  return is_accident;
}

void StateKeeper::ListShards() {
  if (shards_.active()) shards_.List(group_.all());
}

bool StateKeeper::deterministic() const {
  return group_.settings().deterministic && !met_nondeterminism_;
}

void StateKeeper::CopyFrom(int source, bool receive, CopyScope scope) {
  CopyState(group_.all(), source, receive, scope, state_,
            [this] { runtime_.SetActivity("copying the state", job_.startup_seconds); });
}

void StateKeeper::TakeFirstWeights(bool tell) {
  const std::unique_ptr<WeightsFile> file = runtime_.OpenInitFrom();
  if (file == nullptr) return;
  InitFrom(*file, group_.settings(), epochs_, state_,
           [this] { runtime_.SetActivity("reading init_from", job_.startup_seconds); });
  if (!tell) return;
  runtime_.Notify(EventKind::kRestore,
                  "init_from " + file->source().path + ": " + c10::Join("; ", file->notes()));
}

}  // namespace ballast
