#include "worker/runtime/local_coordinator.h"

#include <absl/strings/str_format.h>

#include <iostream>

#include "common/status.h"
#include "common/text.h"
#include "spec/defaults.h"
#include "spec/validate.h"

namespace ballast {
namespace {

constexpr absl::Duration kPollPeriod = absl::Milliseconds(20);
constexpr absl::Duration kProgressPeriod = absl::Seconds(5);

void Say(const std::string& text) { std::cerr << "ballast: " + Printable(text) + "\n"; }

std::string ProgressText(const v1::Standing& standing) {
  std::string text = absl::StrFormat("step %d", standing.step());
  if (standing.total_steps() > 0) absl::StrAppendFormat(&text, "/%d", standing.total_steps());
  for (const auto& [name, value] : std::map(standing.metrics().begin(), standing.metrics().end())) {
    absl::StrAppendFormat(&text, "  %s %.4g", name, value);
  }
  return text;
}

}  // namespace

absl::StatusOr<v1::JoinResponse> LocalCoordinator::Join(const v1::JoinRequest& request) {
  const v1::Training training = ResolveTraining({}, request.training(), /*default_replicas=*/1);
  RETURN_IF_ERROR(ValidateTraining(training));
  const absl::MutexLock lock(mutex_);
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
    notices_shown_ = std::max(notices_shown_, notice.number());
  }
  const v1::Standing& standing = report.standing();
  if (!report.points().empty() &&
      (absl::Now() > next_progress_ || standing.step() == standing.total_steps())) {
    Say(ProgressText(standing));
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
  response.set_recorded_step(standing.step());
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
  kept_.push_back(request.checkpoint().uri());
  if (std::ssize(kept_) > CheckpointsToKeep(job_.spec())) kept_.pop_front();
  if (request.parked() && !request.finished()) {
    Say("go on with `ballast resume --from " + request.checkpoint().uri() + "`");
  }
  over_ = over_ || request.parked();
  v1::CommitCheckpointResponse response;
  response.mutable_keep()->Assign(kept_.begin(), kept_.end());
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
