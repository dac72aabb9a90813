#include "client/history.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "client/submission.h"
#include "common/points.h"
#include "common/proto.h"
#include "spec/changes.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

absl::Status CheckHasTaken(const v1::Job& job, int64_t step) {
  if (IsPlainScript(job.spec())) {
    return absl::FailedPreconditionError(
        absl::StrFormat("job %s is a plain script, whose steps Ballast does not see", job.name()));
  }
  if (!job.has_training()) {
    return absl::FailedPreconditionError(absl::StrFormat("job %s has not started", job.name()));
  }
  if (step <= job.step()) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrFormat("job %s has got only to step %d", job.name(), job.step()));
}

v1::JobSpec AppliedSpec(const v1::Job& job) {
  v1::JobSpec spec = job.spec();
  *spec.mutable_training() = job.training();
  return spec;
}

void Part(v1::JobDiff& diff, int64_t step, const std::string& difference) {
  if (diff.has_first_step() && diff.first_step() <= step) return;
  diff.set_first_step(step);
  diff.set_difference(difference);
}

void ComparePoints(const v1::ListMetricsResponse& first, const v1::ListMetricsResponse& second,
                   v1::JobDiff& diff) {
  auto other = second.points().begin();
  for (const v1::Point& point : first.points()) {
    other =
        std::ranges::lower_bound(other, second.points().end(), point.step(), {}, &v1::Point::step);
    if (other == second.points().end() || other->step() != point.step() || point.step() == 0)
      continue;
    const bool follows = diff.has_compared() && diff.compared().last() == point.step() - 1;
    if (!diff.has_compared()) diff.mutable_compared()->set_first(point.step());
    diff.mutable_compared()->set_last(point.step());
    // A step's fingerprint is of what the step before has left.
    if (FingerprintsDiffer(point, *other)) {
      Part(diff, point.step() - (follows ? 1 : 0),
           follows ? "its update gave other parameters" : "it began with other parameters");
    } else if (const std::string values = DifferenceInValues(point, *other); !values.empty()) {
      Part(diff, point.step(), values);
    }
  }
}

}  // namespace

absl::StatusOr<v1::Origin> OriginOfStep(const Client& client, const v1::Job& job, int64_t step,
                                        int64_t newest_start) {
  // A replay may be of the step that failed.
  RETURN_IF_ERROR(CheckHasTaken(job, newest_start));
  ASSIGN_OR_RETURN(const v1::ListCheckpointsResponse kept, client.Checkpoints(job.id()));
  v1::Origin origin;
  for (const v1::Checkpoint& each : kept.checkpoints()) {
    if (each.step() <= newest_start) *origin.mutable_checkpoint() = each;
  }
  // The steps from there on had the settings that end at the next change, if there is one.
  const auto& changes = job.settings_steps();
  const auto next = std::ranges::upper_bound(changes, origin.checkpoint().step());
  if (next == changes.end()) {
    *origin.mutable_spec() = AppliedSpec(job);
    origin.set_platform(job.platform());
    *origin.mutable_same_bits_ended_by() = job.same_bits_ended_by();
    return origin;
  }
  const int64_t previous = next == changes.begin() ? -1 : *(next - 1);
  std::string saved_with_them;
  for (const v1::Checkpoint& each : kept.checkpoints()) {
    if (each.step() > previous && each.step() <= *next) saved_with_them = each.uri();
  }
  if (!origin.has_checkpoint() || step > *next || saved_with_them.empty()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "job %s has no checkpoint from which it reached step %d under one set of settings: they "
        "changed after step %s. %s",
        job.name(), step, absl::StrJoin(changes, ", "),
        job.has_parent() && step <= job.parent().step()
            ? "Use its parent, " + job.parent().job_id()
            : "See `ballast checkpoint list`; checkpoint.keep_every_steps keeps more"));
  }
  ASSIGN_OR_RETURN(const v1::SubmitJobRequest saved, RequestFromCheckpoint(saved_with_them));
  const v1::Checkpoint start = origin.checkpoint();
  origin = saved.origin();
  *origin.mutable_checkpoint() = start;
  *origin.mutable_spec()->mutable_env() = job.spec().env();
  return origin;
}

absl::StatusOr<v1::JobDiff> DiffJobs(const Client& client, const v1::Job& first,
                                     const v1::Job& second) {
  for (const v1::Job* job : {&first, &second}) RETURN_IF_ERROR(CheckHasTaken(*job, 0));
  v1::JobDiff diff;
  v1::JobSpec other = AppliedSpec(second);
  other.set_name(first.name());
  for (const SettingChange& change : ListChanges(AppliedSpec(first), other))
    diff.add_settings(change.description);
  if (first.platform() != second.platform()) {
    diff.add_settings(
        absl::StrFormat("the platform changed from %s to %s", first.platform(), second.platform()));
  }
  ASSIGN_OR_RETURN(const auto first_points, client.Metrics(first.id()));
  ASSIGN_OR_RETURN(const auto second_points, client.Metrics(second.id()));
  ComparePoints(first_points, second_points, diff);

  // No later fingerprint covers the last update, and none covers the rest of the state.
  ASSIGN_OR_RETURN(const auto first_saves, client.Checkpoints(first.id()));
  ASSIGN_OR_RETURN(const auto second_saves, client.Checkpoints(second.id()));
  bool has_common_save = false;
  for (const v1::Checkpoint& each : first_saves.checkpoints()) {
    const auto found =
        std::ranges::find(second_saves.checkpoints(), each.step(), &v1::Checkpoint::step);
    if (found == second_saves.checkpoints().end()) continue;
    has_common_save = true;
    if (found->digest() == each.digest()) continue;
    Part(diff, each.step(), "its checkpoints differ, and `ballast checkpoint diff` says in what");
  }
  if (diff.has_compared() || has_common_save) return diff;
  return absl::FailedPreconditionError(
      absl::StrFormat("jobs %s and %s have no step in common", first.name(), second.name()));
}

}  // namespace ballast
