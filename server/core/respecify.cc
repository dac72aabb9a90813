#include "server/core/respecify.h"

#include <absl/strings/str_format.h>

#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "common/uri.h"
#include "server/core/job.h"
#include "server/core/tokens.h"
#include "server/core/training.h"
#include "spec/changes.h"
#include "spec/defaults.h"
#include "spec/validate.h"

namespace ballast {
namespace {

// With its environment too.
v1::JobSpec WithRecipeOf(const v1::JobSpec& source, v1::JobSpec spec = {}) {
  *spec.mutable_command() = source.command();
  *spec.mutable_training() = source.training();
  *spec.mutable_env() = source.env();
  spec.set_workdir(source.workdir());
  spec.set_workdir_digest(source.workdir_digest());
  return spec;
}

absl::Status RefuseWhatIsFixed(const JobRecord& job, const v1::JobSpec& spec) {
  if (spec.name() != job.spec().name()) return absl::InvalidArgumentError("name: cannot change");
  if (!job.has_training()) return absl::OkStatus();
  if (IsPlainScript(spec)) {
    return absl::InvalidArgumentError("launch: cannot change once a job has trained");
  }
  const v1::Training& asked = job.spec().training();
  if (job.training().optimizer().kind() == v1::OPTIMIZER_KIND_PROGRAM &&
      CanonicalBytes(spec.training().optimizer()) != CanonicalBytes(asked.optimizer())) {
    return absl::InvalidArgumentError(
        "training.optimizer: the program has an optimizer of its own. Change it there, or scale "
        "its learning rate with training.lr_scale");
  }
  if (CanonicalBytes(spec.training().init_from()) != CanonicalBytes(asked.init_from())) {
    return absl::InvalidArgumentError(
        "training.init_from: the job goes on from its own checkpoint. Submit a new job");
  }
  return absl::OkStatus();
}

absl::Status CheckParent(const v1::Origin& origin, const Cluster& cluster) {
  if (cluster.job(origin.parent().job_id()) == nullptr) {
    return absl::NotFoundError("origin.parent.job_id: no job has this id");
  }
  if (origin.parent().step() < origin.checkpoint().step()) {
    return absl::InvalidArgumentError("origin.parent.step: is before the checkpoint");
  }
  return absl::OkStatus();
}

// So that a fork is refused now, and not hours later at its parent's step.
absl::Status CheckRecipeCanFollow(JobRecord job, const v1::JobSpec& spec, const Draft& draft) {
  Draft scratch(draft.cluster(), draft.now());
  job.add_checkpoints()->set_step(job.parent().step());
  return ReplaceSpec(job, spec, scratch);
}

v1::JobSpec SpecWith(const v1::CheckpointPolicy& policy) {
  v1::JobSpec spec;
  *spec.mutable_checkpoint() = policy;
  return spec;
}

void FollowNewPolicy(JobRecord& job, const v1::CheckpointPolicy& before, const Draft& draft) {
  if (PolicyOf(job).keep_best().metric() != before.keep_best().metric()) {
    for (v1::Checkpoint& each : *job.mutable_checkpoints()) each.clear_score();
  }
  job.set_checkpoint_folder(CheckpointFolder(job, draft.cluster().options()));
}

void LeaveParent(JobRecord& job, Draft& draft) {
  const v1::JobSpec spec = WithRecipeOf(job.own_recipe(), job.spec());
  job.clear_own_recipe();
  if (const absl::Status status = ReplaceSpec(job, spec, draft); !status.ok()) {
    EndJob(job, v1::JOB_STATE_FAILED, std::string(status.message()), draft.now());
    return;
  }
  // A program reads its settings as it starts.
  for (WorkerRecord& worker : *job.mutable_workers()) StopWorker(worker, kExitGrace, draft.now());
  job.clear_store_probe();
  job.set_just_resumed(true);
}

}  // namespace

std::string CheckpointFolder(const JobRecord& job, const ClusterOptions& options) {
  const std::string asked = PolicyOf(job).store();
  return (asked.empty() ? options.store : ResolveUri(asked, job.directory())) + "/" + job.id();
}

absl::Status ValidateSubmitted(const v1::JobSpec& spec) {
  if (spec.workdir().empty() != spec.workdir_digest().empty()) {
    return absl::InvalidArgumentError(
        "workdir: goes with the workdir_digest that PutWorkdir gives");
  }
  return ValidateSpec(spec);
}

bool HaveSameRecipe(const v1::JobSpec& one, const v1::JobSpec& other) {
  return std::ranges::equal(one.command(), other.command()) &&
         one.workdir_digest() == other.workdir_digest() &&
         CanonicalBytes(one.training()) == CanonicalBytes(other.training());
}

absl::Status ApplyWorkerRange(JobRecord& job, Draft& draft) {
  RETURN_IF_ERROR(FitReplicasToWorkers(job, draft));
  if (MaxWorkers(job.spec()) > Replicas(job) && !TakesAllSlots(job.spec())) {
    draft.Note(job, absl::StrFormat("the job has %s, so it uses at most that many workers",
                                    Count(Replicas(job), "replica")));
  }
  if (job.memory_floor() > MaxWorkers(job.spec())) {
    return absl::FailedPreconditionError(
        absl::StrFormat("job %s %s. Pause it, and resume it with %s", job.spec().name(),
                        DescribeMemoryFloor(job), SettingsThatSaveMemory(job)));
  }
  return CheckCaps(job, draft);
}

absl::Status ReplaceSpec(JobRecord& job, const v1::JobSpec& spec, Draft& draft) {
  RETURN_IF_ERROR(ValidateSubmitted(spec));
  RETURN_IF_ERROR(RefuseWhatIsFixed(job, spec));
  v1::JobSpec before = job.spec();
  v1::JobSpec after = spec;
  if (job.has_training()) {
    *before.mutable_training() = job.training();
    *after.mutable_training() =
        ReviseTraining(job.training(), job.spec().training(), spec.training());
  } else {
    // Nothing has been trained, so any training may follow.
    *before.mutable_training() = spec.training();
  }
  RETURN_IF_ERROR(RecordChanges(job, before, after, draft));
  const auto placement = [](const v1::JobSpec& each) {
    return std::tuple(each.device(), each.mix_gpu_models(),
                      std::map(each.node_selector().begin(), each.node_selector().end()));
  };
  if (placement(before) != placement(after)) job.clear_pool();
  const v1::CheckpointPolicy policy = PolicyOf(job);
  *job.mutable_spec() = spec;
  FollowNewPolicy(job, policy, draft);
  job.clear_memory_floor();
  if (job.has_training()) {
    RETURN_IF_ERROR(ValidateTraining(after.training()));
    *job.mutable_training() = after.training();
    NoteInexactSettings(job, draft);
  }
  return ApplyWorkerRange(job, draft);
}

absl::Status TakeProgramPolicy(JobRecord& job, const v1::CheckpointPolicy& program, Draft& draft) {
  if (program.ByteSizeLong() == 0 || (job.has_training() && !job.just_resumed())) {
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(ValidatePolicy(program));
  const v1::CheckpointPolicy before = PolicyOf(job);
  // What the program no longer says stays, or an edited script could cost the best checkpoint.
  *job.mutable_program_checkpoint() = ResolvePolicy(program, job.program_checkpoint());
  FollowNewPolicy(job, before, draft);
  if (!job.has_training()) return absl::OkStatus();
  const v1::CheckpointPolicy after = PolicyOf(job);
  RETURN_IF_ERROR(RecordChanges(job, SpecWith(before), SpecWith(after), draft));
  const v1::CheckpointPolicy wanted = ResolvePolicy(job.program_checkpoint(), after);
  NoteOverridden(job, SpecWith(wanted), SpecWith(after), draft);
  return absl::OkStatus();
}

absl::Status StartFrom(JobRecord& job, const v1::Origin& origin, Draft& draft) {
  std::string request = "submitted, to go on from " + origin.checkpoint().uri();
  if (origin.has_parent()) {
    RETURN_IF_ERROR(CheckParent(origin, draft.cluster()));
    *job.mutable_parent() = origin.parent();
    request = absl::StrFormat("submitted, as a fork of job %s at step %d", origin.parent().job_id(),
                              origin.parent().step());
  }
  draft.Record(job, v1::EVENT_KIND_REQUEST, request);
  const v1::JobSpec spec = std::exchange(*job.mutable_spec(), origin.spec());
  job.mutable_spec()->set_name(spec.name());
  // A checkpoint does not hold it.
  if (!origin.has_parent()) *job.mutable_spec()->mutable_env() = spec.env();
  *job.mutable_training() =
      ResolveTraining(origin.spec().training(), {}, job.default_replicas(), kFirstNumerics);
  job.set_platform(origin.platform());
  job.set_just_resumed(true);
  for (const std::string& reason : origin.same_bits_ended_by()) draft.EndSameBits(job, reason);
  if (origin.has_checkpoint() || !origin.has_parent()) {
    *job.add_checkpoints() = *job.mutable_origin() = origin.checkpoint();
    *job.mutable_checkpoints(0)->mutable_time() = job.create_time();
  }
  NoteNewSettings(job);
  if (job.pause_at_step() <= SavedStep(job)) job.clear_pause_at_step();
  if (job.parent().step() <= SavedStep(job) ||
      CanonicalBytes(WithRecipeOf(spec)) == CanonicalBytes(WithRecipeOf(origin.spec()))) {
    return ReplaceSpec(job, spec, draft);
  }
  RETURN_IF_ERROR(CheckRecipeCanFollow(job, spec, draft));
  *job.mutable_own_recipe() = WithRecipeOf(spec);
  return ReplaceSpec(job, WithRecipeOf(origin.spec(), spec), draft);
}

void ExpectPause(JobRecord& job) {
  job.clear_pause_at_step();
  if (job.spec().pause_at_step() > SavedStep(job))
    job.set_pause_at_step(job.spec().pause_at_step());
}

std::optional<int64_t> NextStop(const JobRecord& job) {
  std::optional<int64_t> step;
  if (job.has_pause_at_step()) step = job.pause_at_step();
  if (job.has_own_recipe()) step = std::min(job.parent().step(), step.value_or(INT64_MAX));
  return step;
}

void ReachStop(JobRecord& job, Draft& draft) {
  if (job.has_pause_at_step() && job.pause_at_step() <= SavedStep(job)) {
    job.clear_pause_at_step();
    if (job.target() == v1::JOB_STATE_RUNNING) job.set_target(v1::JOB_STATE_PAUSED);
  }
  if (job.has_own_recipe() && job.parent().step() <= SavedStep(job)) LeaveParent(job, draft);
}

}  // namespace ballast
