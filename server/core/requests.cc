// Rules for what users ask.

#include <absl/strings/str_format.h>

#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "server/core/exclusions.h"
#include "server/core/job.h"
#include "server/core/respecify.h"
#include "server/core/rules.h"
#include "server/core/tokens.h"
#include "server/core/training.h"
#include "server/core/views.h"
#include "spec/defaults.h"
#include "spec/validate.h"

namespace ballast {
namespace {

absl::StatusOr<JobRecord*> EditSubject(const std::string& reference, Draft& draft) {
  ASSIGN_OR_RETURN(const JobRecord* job, draft.cluster().FindJob(reference));
  draft.change().subject = job->id();
  return &draft.Edit(*job);
}

absl::Status WrongState(const JobRecord& job, std::string_view verb) {
  return absl::FailedPreconditionError(absl::StrFormat("cannot %s job %s: its state is %s", verb,
                                                       job.spec().name(), ShortName(job.target())));
}

absl::Status CheckRoomInQueue(const Cluster& cluster) {
  if (std::ssize(cluster.active_jobs()) < cluster.options().max_jobs) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("%d jobs are queued or running, which is the coordinator's --max-jobs",
                      cluster.active_jobs().size()));
}

// Someone who was not shown the job's environment leaves it as it is.
v1::JobSpec WithHiddenValuesOf(const JobRecord& job, v1::JobSpec spec) {
  for (auto& [name, value] : *spec.mutable_env()) {
    if (value == kHidden && job.spec().env().contains(name)) value = job.spec().env().at(name);
  }
  return spec;
}

// Whether the spec or its program could now ask for another number of steps.
bool MayBeLonger(const JobRecord& before, const JobRecord& after) {
  const auto length = [](const JobRecord& job) {
    const v1::Training& training = job.training();
    return std::tuple(training.steps(), training.epochs(), training.global_batch(),
                      job.spec().workdir_digest(),
                      std::map(job.spec().env().begin(), job.spec().env().end()));
  };
  return length(before) != length(after) ||
         !std::ranges::equal(before.spec().command(), after.spec().command());
}

void NoteThatItHasFinished(const JobRecord& job, Draft& draft) {
  draft.Note(job, absl::StrFormat("job %s finished at step %d, and its length has not changed. It "
                                  "will take no step, unless its program now asks for more. To "
                                  "train on, add --set training.%s=N",
                                  job.spec().name(), SavedStep(job),
                                  job.training().has_epochs() ? "epochs" : "steps"));
}

absl::Status PutBackSlot(NodeRecord& node, const v1::DrainNodeRequest& request) {
  if (!request.undo()) return absl::InvalidArgumentError("slot: goes only with `undo`");
  const auto withdrawn = node.withdrawn().find(request.slot());
  if (withdrawn == node.withdrawn().end()) {
    return absl::NotFoundError(
        absl::StrFormat("no audit has withdrawn a slot \"%s\" of %s. See `ballast nodes`",
                        request.slot().substr(0, 128), node.node().name()));
  }
  for (v1::Slot& slot : *node.mutable_node()->mutable_slots()) {
    if (slot.id() == request.slot() && slot.fault() == withdrawn->second) slot.clear_fault();
  }
  node.mutable_withdrawn()->erase(request.slot());
  return absl::OkStatus();
}

}  // namespace

absl::Status Handle(const Submit& submit, Draft& draft) {
  const v1::SubmitJobRequest& request = submit.request;
  const Cluster& cluster = draft.cluster();
  if (const JobRecord* earlier = cluster.JobOfRequest(submit.owner, request.request_id())) {
    draft.change().subject = earlier->id();
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(ValidateSubmitted(request.spec()));
  if (!request.directory().empty() && !request.directory().starts_with('/')) {
    return absl::InvalidArgumentError("directory: must be an absolute path");
  }
  if (request.request_id().size() > 256 || request.directory().size() > 4096 ||
      request.origin().ByteSizeLong() > 2 * kMaxSpecBytes) {
    return absl::InvalidArgumentError(
        "the limits are 256 bytes for request_id, 4 KiB for directory and 2 MiB for origin");
  }
  RETURN_IF_ERROR(CheckRoomInQueue(cluster));
  // An id wins over a name, so a name that is also an id would find the wrong job.
  if (!absl::IsNotFound(cluster.FindJob(submit.id).status())) {
    return absl::UnavailableError("id taken; try again");
  }
  const bool named_as_id = cluster.job(request.spec().name()) != nullptr;
  // A job with no name has its id for one, and its checkpoints pass that on.
  const bool inherited = request.origin().spec().name() == request.spec().name();
  if (named_as_id && !inherited) {
    return absl::InvalidArgumentError(
        absl::StrFormat("name: %s is the id of another job", request.spec().name()));
  }

  JobRecord& job = draft.change().jobs[submit.id];
  draft.change().subject = submit.id;
  job.set_id(submit.id);
  job.set_owner(submit.owner);
  job.set_request_id(request.request_id());
  job.set_serial(cluster.next_ticket());
  job.set_ticket(cluster.next_ticket());
  *job.mutable_create_time() = ToTimestamp(draft.now());
  *job.mutable_spec() = request.spec();
  if (job.spec().name().empty() || named_as_id) job.mutable_spec()->set_name(job.id());
  job.set_directory(request.directory());
  job.set_checkpoint_folder(CheckpointFolder(job, cluster.options()));
  job.set_default_replicas(submit.slots.value_or(MaxWorkers(job.spec())));
  job.set_target(v1::JOB_STATE_RUNNING);
  job.set_adopt_from(1);
  job.set_trusted_step(0);
  ExpectPause(job);
  if (request.has_origin()) return StartFrom(job, request.origin(), draft);
  draft.Record(job, v1::EVENT_KIND_REQUEST, "submitted");
  return ApplyWorkerRange(job, draft);
}

absl::Status Handle(const v1::PauseJobRequest& request, Draft& draft) {
  ASSIGN_OR_RETURN(JobRecord * job, EditSubject(request.job(), draft));
  if (job->target() == v1::JOB_STATE_PAUSED) return absl::OkStatus();
  if (job->target() != v1::JOB_STATE_RUNNING) return WrongState(*job, "pause");
  job->set_target(v1::JOB_STATE_PAUSED);
  job->clear_pause_error();
  // Members that are already suspended may have failed to save. Let that be reported again.
  for (WorkerRecord& worker : *job->mutable_workers()) worker.clear_failed_save_generation();
  draft.Record(*job, v1::EVENT_KIND_REQUEST, "asked to pause");
  return absl::OkStatus();
}

absl::Status Handle(const v1::ResumeJobRequest& request, Draft& draft) {
  ASSIGN_OR_RETURN(JobRecord * job, EditSubject(request.job(), draft));
  if (IsActive(*job)) {
    return absl::FailedPreconditionError(
        absl::StrFormat("cannot resume job %s: it is %s. Pause it first, or use `ballast resize`",
                        job->spec().name(), ShortName(job->state())));
  }
  RETURN_IF_ERROR(CheckRoomInQueue(draft.cluster()));
  draft.Record(*job, v1::EVENT_KIND_REQUEST, "resumed");
  job->clear_warnings();
  job->clear_warning_count();
  const bool was_script = IsPlainScript(job->spec());
  const std::string folder = job->checkpoint_folder();
  // Saves that the coordinator never heard of count only for the training that made them.
  const bool retrained = request.has_spec() && !HaveSameRecipe(request.spec(), job->spec());
  if (retrained && job->has_own_recipe()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "job %s has its parent's settings up to step %d. Resume it as it is, or make another fork",
        job->spec().name(), job->parent().step()));
  }
  if (retrained) job->set_adopt_from(job->generation().number() + 1);
  // With no checkpoint to go on from, nothing about it is fixed yet.
  if (retrained && job->checkpoints().empty()) {
    ForgetTraining(*job);
    job->clear_pool();
  }
  RETURN_IF_ERROR(request.has_spec()
                      ? ReplaceSpec(*job, WithHiddenValuesOf(*job, request.spec()), draft)
                      : CheckCaps(*job, draft));
  if (job->state() == v1::JOB_STATE_SUCCEEDED && job->has_training() &&
      !MayBeLonger(*draft.cluster().job(job->id()), *job)) {
    NoteThatItHasFinished(*job, draft);
  }
  job->set_target(v1::JOB_STATE_RUNNING);
  job->set_ticket(draft.cluster().next_ticket());
  job->clear_message();
  job->clear_wait_reason();
  job->clear_failures();
  job->clear_failure();
  job->clear_failed_joins();
  job->clear_start_after();
  job->clear_train_after();
  // A script would not notice that its checkpoints are missing, so it keeps its store probe.
  if (!was_script || !IsPlainScript(job->spec()) || job->checkpoint_folder() != folder)
    job->clear_store_probe();
  job->clear_excluded_nodes();
  job->clear_release();
  job->clear_rollbacks();
  job->clear_rollback_step();
  ExpectPause(*job);
  job->set_just_resumed(true);
  return absl::OkStatus();
}

absl::Status Handle(const v1::ResizeJobRequest& request, Draft& draft) {
  ASSIGN_OR_RETURN(JobRecord * job, EditSubject(request.job(), draft));
  if (job->target() != v1::JOB_STATE_RUNNING) {
    return absl::FailedPreconditionError(
        absl::StrCat(WrongState(*job, "resize").message(), ". Use `ballast resume --workers`"));
  }
  v1::JobSpec& spec = *job->mutable_spec();
  *spec.mutable_workers() = request.workers();
  v1::JobSpec checked = spec;
  if (!IsPlainScript(spec)) checked.mutable_training()->set_replicas(Replicas(*job));
  RETURN_IF_ERROR(ValidateSpec(checked));
  draft.Record(*job, v1::EVENT_KIND_REQUEST,
               absl::StrFormat("resized to %d:%d workers", MinWorkers(spec), MaxWorkers(spec)));
  return ApplyWorkerRange(*job, draft);
}

absl::Status Handle(const v1::CancelJobRequest& request, Draft& draft) {
  ASSIGN_OR_RETURN(JobRecord * job, EditSubject(request.job(), draft));
  if (job->target() == v1::JOB_STATE_CANCELLED) return absl::OkStatus();
  const bool at_work = IsFinishing(*job) || !WorkersIn(*job, v1::WORKER_STATE_MEMBER).empty();
  if (!at_work &&
      (job->target() == v1::JOB_STATE_SUCCEEDED || job->target() == v1::JOB_STATE_FAILED)) {
    return WrongState(*job, "cancel");
  }
  draft.Record(*job, v1::EVENT_KIND_REQUEST, "asked to cancel");
  EndJob(*job, v1::JOB_STATE_CANCELLED, "", draft.now());
  return absl::OkStatus();
}

absl::Status Handle(const v1::DeleteJobRequest& request, Draft& draft) {
  ASSIGN_OR_RETURN(const JobRecord* job, draft.cluster().FindJob(request.job()));
  if (IsActive(*job)) {
    return absl::FailedPreconditionError(
        absl::StrFormat("cannot delete job %s: it is %s. Cancel it first", job->spec().name(),
                        ShortName(job->state())));
  }
  draft.change().deleted_jobs.push_back(job->id());
  return absl::OkStatus();
}

absl::Status Handle(const v1::DrainNodeRequest& request, Draft& draft) {
  const NodeRecord* node = draft.cluster().node(request.node());
  if (node == nullptr) {
    return absl::NotFoundError(absl::StrFormat("no node is named \"%s\". See `ballast nodes`",
                                               request.node().substr(0, 128)));
  }
  if (!request.slot().empty()) return PutBackSlot(draft.Edit(*node), request);
  draft.Edit(*node).set_drained(!request.undo());
  if (request.undo()) LiftExclusions(request.node(), draft);
  return absl::OkStatus();
}

}  // namespace ballast
