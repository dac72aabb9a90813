#include "server/core/training.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "common/proto.h"
#include "common/status.h"
#include "server/core/job.h"
#include "spec/changes.h"
#include "spec/defaults.h"
#include "spec/validate.h"

namespace ballast {
namespace {

v1::JobSpec SpecWith(v1::Training training) {
  v1::JobSpec spec;
  *spec.mutable_training() = std::move(training);
  return spec;
}

std::string Differences(const v1::JobSpec& before, const v1::JobSpec& after) {
  return absl::StrJoin(
      ListChanges(before, after), "; ",
      [](std::string* text, const SettingChange& change) { *text += change.description; });
}

absl::Status FixTraining(JobRecord& job, const v1::JoinRequest& join, Draft& draft) {
  const v1::Training& program = join.training();
  const int numerics = join.release().empty() ? kFirstNumerics : kNewestNumerics;
  *job.mutable_training() =
      ResolveTraining(job.spec().training(), program, job.default_replicas(), numerics);
  RETURN_IF_ERROR(ValidateTraining(job.training()));
  if (!job.spec().training().has_replicas() && !program.has_replicas()) {
    draft.Record(job, v1::EVENT_KIND_NOTE,
                 absl::StrFormat("training.replicas is not set, so it is %d, the most workers that "
                                 "the job was submitted for",
                                 job.default_replicas()));
  }
  RETURN_IF_ERROR(FitReplicasToWorkers(job, draft));
  NoteInexactSettings(job, draft);
  const v1::Optimizer& asked = job.spec().training().optimizer();
  if (program.optimizer().kind() == v1::OPTIMIZER_KIND_PROGRAM && asked.ByteSizeLong() > 0 &&
      asked.kind() != v1::OPTIMIZER_KIND_PROGRAM) {
    draft.Record(job, v1::EVENT_KIND_WARNING,
                 "the program has an optimizer of its own, which takes the place of the spec's");
  }
  return absl::OkStatus();
}

void NoteOverriddenSettings(const JobRecord& job, const v1::Training& program, Draft& draft) {
  NoteOverridden(job, SpecWith(ResolveTraining(program, job.training(), Replicas(job))),
                 SpecWith(job.training()), draft);
}

}  // namespace

absl::Status TakeProgramSettings(JobRecord& job, const v1::JoinRequest& join, Draft& draft) {
  const v1::Training& program = join.training();
  const bool resumed = job.just_resumed();
  job.clear_just_resumed();
  if (!job.has_training()) return FixTraining(job, join, draft);
  const v1::Training wanted =
      ResolveTraining(job.spec().training(), program, Replicas(job), job.training().numerics());
  const std::string changes = Differences(SpecWith(job.training()), SpecWith(wanted));
  if (changes.empty()) {
    if (resumed) NoteOverriddenSettings(job, program, draft);
    return absl::OkStatus();
  }
  if (!resumed) {
    draft.Record(job, v1::EVENT_KIND_WARNING,
                 "in a new worker's program, " + changes +
                     ". The job keeps its settings until it is paused and resumed");
    return absl::OkStatus();
  }
  if (job.checkpoints().empty()) {
    job.set_adopt_from(job.generation().number() + 1);
    ForgetTraining(job);
    return FixTraining(job, join, draft);
  }
  RETURN_IF_ERROR(ValidateTraining(wanted));
  RETURN_IF_ERROR(RecordChanges(job, SpecWith(job.training()), SpecWith(wanted), draft));
  *job.mutable_training() = wanted;
  job.clear_memory_floor();
  NoteInexactSettings(job, draft);
  NoteOverriddenSettings(job, program, draft);
  return FitReplicasToWorkers(job, draft);
}

absl::Status RecordChanges(JobRecord& job, const v1::JobSpec& before, const v1::JobSpec& after,
                           Draft& draft) {
  const int64_t reached = SavedStep(job);
  if (after.training().has_steps() && after.training().steps() < reached) {
    return absl::InvalidArgumentError(
        absl::StrFormat("training.steps: the job is already at step %d", reached));
  }
  RETURN_IF_ERROR(CheckStateFits(before.training(), after.training()));
  for (const SettingChange& change : ListChanges(before, after)) {
    if (change.alters_result && !job.checkpoints().empty()) {
      draft.EndSameBits(job, change.description);
      NoteNewSettings(job);
    } else {
      draft.Record(job, v1::EVENT_KIND_NOTE, change.description);
    }
  }
  return absl::OkStatus();
}

void NoteOverridden(const JobRecord& job, const v1::JobSpec& program, const v1::JobSpec& applied,
                    Draft& draft) {
  const std::string overridden = Differences(program, applied);
  if (overridden.empty()) return;
  draft.Record(job, v1::EVENT_KIND_NOTE,
               "the spec's settings win over the program's, so " + overridden +
                   ". Change them with `ballast resume --set`");
}

void ForgetTraining(JobRecord& job) {
  job.clear_training();
  job.clear_memory_floor();
  job.clear_platform();
  job.clear_same_bits_ended_by();
}

absl::Status FitReplicasToWorkers(JobRecord& job, Draft& draft) {
  const int replicas = Replicas(job);
  if (MinWorkers(job.spec()) <= replicas) return absl::OkStatus();
  const int wanted = MaxWorkers(job.spec());
  const v1::Training& training = job.has_training() ? job.training() : job.spec().training();
  const int passes = std::max(1, training.accumulation());
  if (training.has_global_batch() && training.global_batch() / passes < wanted) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "workers: %d workers need as many replicas, and a global_batch of %d allows at most %d",
        wanted, training.global_batch(), training.global_batch() / passes));
  }
  job.mutable_spec()->mutable_training()->set_replicas(wanted);
  if (job.has_training()) job.mutable_training()->set_replicas(wanted);
  NoteNewSettings(job);
  draft.EndSameBits(job, absl::StrFormat("cut from %d into %d replicas, to run on %d workers",
                                         replicas, wanted, wanted));
  return absl::OkStatus();
}

void NoteInexactSettings(JobRecord& job, Draft& draft) {
  if (job.training().reduction() == v1::REDUCTION_FAST) {
    draft.EndSameBits(job, "reduction: fast sums gradients in an order that follows the workers");
  }
  if (!job.training().deterministic()) {
    draft.EndSameBits(job, "deterministic: false allows kernels that vary from run to run");
  }
  if (IsSharded(job.training()) && !ShardingKeepsTheBits(job.training())) {
    draft.EndSameBits(job,
                      "sharding changes the rounding of numerics 1, which sums the gradient's norm "
                      "by bucket and aligns gradients differently");
  }
}

}  // namespace ballast
