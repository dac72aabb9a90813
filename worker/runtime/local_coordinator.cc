#include "worker/runtime/local_coordinator.h"

#include <absl/strings/str_format.h>

#include <iostream>
#include <limits>

#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "common/uri.h"
#include "spec/defaults.h"
#include "spec/validate.h"

namespace ballast {
namespace {

constexpr absl::Duration kPollPeriod = absl::Milliseconds(20);
constexpr absl::Duration kProgressPeriod = absl::Seconds(5);

void Say(const std::string& text) { std::cerr << "ballast: " + Printable(text) + "\n"; }

std::string ProgressText(const v1::Standing& progress) {
  std::string text = absl::StrFormat("step %d", progress.step());
  if (progress.total_steps() > 0) absl::StrAppendFormat(&text, "/%d", progress.total_steps());
  for (const auto& [name, value] : std::map(progress.metrics().begin(), progress.metrics().end())) {
    absl::StrAppendFormat(&text, "  %s %.4g", name, value);
  }
  return text;
}

}  // namespace

LocalCoordinator::LocalCoordinator(const v1::Replay& replay) : replay_(replay) {
  *job_.mutable_spec() = replay.spec();
  job_.set_directory(replay.directory());
  job_.set_checkpoint_folder(replay.checkpoint_folder());
  job_.set_coordinator_patience_seconds(std::numeric_limits<double>::infinity());
  v1::Generation& generation = *directive_.mutable_generation();
  if (replay.has_start()) *generation.add_checkpoints() = replay.start();
  *generation.mutable_same_bits_ended_by() = replay.same_bits_ended_by();
  generation.set_pause_at_step(replay.step());
  generation.set_saves_nothing(!replay.keep());
}

absl::StatusOr<v1::JoinResponse> LocalCoordinator::Join(const v1::JoinRequest& request) {
  const absl::MutexLock lock(mutex_);
  const v1::Training training =
      replay_ ? job_.spec().training()
              : ResolveTraining({}, request.training(), /*default_replicas=*/1);
  RETURN_IF_ERROR(ValidateTraining(training));
  if (training.on_loss_spike() == v1::LOSS_SPIKE_POLICY_ROLLBACK && !replay_) {
    return absl::InvalidArgumentError(
        "training.on_loss_spike: a rollback restarts the program, so start it with `ballast run`, "
        "or choose `skip`");
  }
  if (replay_) {
    replay_->SetPlatform(request.platform());
  } else {
    const v1::CheckpointPolicy& policy = request.checkpoint();
    RETURN_IF_ERROR(ValidatePolicy(policy));
    *job_.mutable_spec()->mutable_checkpoint() = policy;
    if (!policy.store().empty()) {
      job_.set_checkpoint_folder(ResolveUri(policy.store(), job_.directory()) + "/" +
                                 job_.spec().name());
    }
  }
  *job_.mutable_spec()->mutable_training() = training;
  v1::Generation& generation = *directive_.mutable_generation();
  generation.set_number(1);
  generation.add_members(request.key().worker());
  *generation.mutable_training() = training;
  return job_;
}

absl::StatusOr<v1::ReportWorkerResponse> LocalCoordinator::Report(
    const v1::ReportWorkerRequest& report) {
  const absl::MutexLock lock(mutex_);
  for (const v1::Notice& notice : report.notices()) {
    if (notice.number() > notices_shown_) Say(notice.message());
    // Only a replay that has left its run can come to one.
    if (notice.has_rollback()) over_ = true;
    notices_shown_ = std::max(notices_shown_, notice.number());
  }
  for (const v1::Point& point : report.points()) {
    if (const std::string news = replay_ ? replay_->Add(point) : ""; !news.empty()) Say(news);
  }
  const v1::Standing& progress = report.standing();
  if (!report.points().empty() &&
      (absl::Now() > next_progress_ || progress.step() == progress.total_steps())) {
    Say(ProgressText(progress));
    next_progress_ = absl::Now() + kProgressPeriod;
  }
  const v1::WorkerStatus& status = report.status();
  const int64_t number = directive_.generation().number();
  if (status.failed_save_generation() > 0) {
    failure_ = "could not save: " + status.failed_save_cause();
  } else if (number > 0 && status.broken_generation() == number) {
    if (status.break_kind() != v1::BREAK_KIND_RETRY) failure_ = status.break_cause();
    if (failure_.empty()) directive_.mutable_generation()->set_number(number + 1);
  }
  v1::Generation& generation = *directive_.mutable_generation();
  if (number > 0 && status.wants_to_leave() && !generation.hold()) {
    generation.set_number(generation.number() + 1);
    generation.set_hold(true);
  }
  over_ = over_ || !failure_.empty();
  v1::ReportWorkerResponse response;
  response.set_recorded_step(progress.step());
  return response;
}

absl::StatusOr<v1::PollDirectiveResponse> LocalCoordinator::Poll(
    const v1::PollDirectiveRequest& /*request*/) {
  const absl::MutexLock lock(mutex_);
  if (mutex_.AwaitWithTimeout(absl::Condition(&over_), kPollPeriod)) {
    return absl::AbortedError("the run is over");
  }
  return directive_;
}

absl::StatusOr<v1::CommitCheckpointResponse> LocalCoordinator::Commit(
    const v1::CommitCheckpointRequest& request) {
  const absl::MutexLock lock(mutex_);
  Say(absl::StrFormat("saved step %d to %s", request.checkpoint().step(),
                      request.checkpoint().uri()));
  const v1::CheckpointPolicy& policy = job_.spec().checkpoint();
  EraseIf(kept_, [&](const auto& each) { return each.step() == request.checkpoint().step(); });
  *kept_.Add() = request.checkpoint();
  const std::set<int64_t> steps = StepsToKeep(policy, kept_);
  EraseIf(kept_, [&](const auto& each) { return !steps.contains(each.step()); });
  const v1::Checkpoint* best = BestCheckpoint(policy, kept_);
  if (best != nullptr && request.finished()) {
    Say(absl::StrFormat("the best %s, %.4g, is in %s", policy.keep_best().metric(), best->score(),
                        best->uri()));
  }
  if (replay_) replay_->SetCheckpoint(request.checkpoint());
  if (request.parked() && !request.finished()) {
    Say("continue with `ballast resume --from " + request.checkpoint().uri() + "`");
  }
  over_ = over_ || request.parked();
  v1::CommitCheckpointResponse response;
  for (const v1::Checkpoint& each : kept_) response.add_keep(each.uri());
  return response;
}

absl::StatusOr<v1::RendezvousResponse> LocalCoordinator::Rendezvous(
    const v1::RendezvousRequest& /*request*/) {
  return absl::FailedPreconditionError("a lone worker has nobody to meet");
}

std::string LocalCoordinator::failure() const {
  const absl::MutexLock lock(mutex_);
  return failure_;
}

}  // namespace ballast
