// Rules for what workers report.

#include <absl/strings/str_format.h>

#include "common/proto.h"
#include "common/status.h"
#include "server/core/backups.h"
#include "server/core/exclusions.h"
#include "server/core/failures.h"
#include "server/core/job.h"
#include "server/core/respecify.h"
#include "server/core/retention.h"
#include "server/core/rollbacks.h"
#include "server/core/rules.h"
#include "server/core/training.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

constexpr int kMostMissedCheckpoints = 100;

void ForgetMiss(JobRecord& job, int64_t step) {
  EraseIf(*job.mutable_missed_checkpoints(),
          [&](const v1::MissedCheckpoint& each) { return each.step() == step; });
}

// False if it is no news, or if the step has been saved since.
bool RecordMiss(JobRecord& job, const v1::MissedCheckpoint& miss) {
  auto& missed = *job.mutable_missed_checkpoints();
  if (std::ranges::count(missed, miss.step(), &v1::MissedCheckpoint::step) > 0 ||
      std::ranges::count(job.checkpoints(), miss.step(), &v1::Checkpoint::step) > 0) {
    return false;
  }
  if (missed.size() == kMostMissedCheckpoints) missed.erase(missed.begin());
  *missed.Add() = miss;
  return true;
}

// For when the workers that knew why have gone before they could tell.
void RecordMilestonesPassedOver(JobRecord& job, int64_t after, int64_t before) {
  const int64_t every = PolicyOf(job).keep_every_steps();
  // A run that goes on from another tool's does not begin at 0.
  if (every == 0 || (after < 0 && job.training().init_from().continue_training())) return;
  const int64_t last = (before - 1) / every;
  const int64_t first =
      std::max((std::max<int64_t>(after, 0) / every) + 1, last - kMostMissedCheckpoints + 1);
  for (int64_t count = first; count <= last; ++count) {
    v1::MissedCheckpoint miss;
    miss.set_step(count * every);
    miss.set_cause("no save of it reached the coordinator");
    RecordMiss(job, miss);
  }
}

void RecordNotice(JobRecord& job, WorkerRecord& worker, const v1::Notice& notice, Draft& draft) {
  if (notice.number() <= worker.notices_recorded()) return;
  worker.set_notices_recorded(notice.number());
  if (notice.has_rollback()) {
    RollBack(job, notice.rollback(), notice.message(), draft);
    return;
  }
  if (notice.has_missed_checkpoint() && !RecordMiss(job, notice.missed_checkpoint())) return;
  // Every worker loads the same data and model, so the oldest speaks for all about those.
  if (notice.kind() == v1::EVENT_KIND_WARNING && worker.state() == v1::WORKER_STATE_STARTING &&
      worker.id() != job.workers(0).id()) {
    return;
  }
  if (notice.kind() == v1::EVENT_KIND_SAME_BITS_ENDED) {
    draft.EndSameBits(job, notice.message());
  } else {
    draft.Record(job, notice.kind(), notice.message());
  }
  EraseIf(*job.mutable_checkpoints(),
          [&](const v1::Checkpoint& each) { return each.uri() == notice.damaged_checkpoint(); });
}

void NoteBreak(JobRecord& job, const WorkerRecord& worker, const v1::WorkerStatus& status,
               Draft& draft) {
  if (status.broken_generation() <= job.broken_through() ||
      status.broken_generation() > job.generation().number()) {
    return;
  }
  const std::string cause = absl::StrCat(Describe(worker), ": ", status.break_cause());
  if (status.broken_generation() < job.generation().number() ||
      status.break_kind() == v1::BREAK_KIND_RETRY) {
    job.set_broken_through(status.broken_generation());
  } else if (status.break_kind() == v1::BREAK_KIND_OUT_OF_MEMORY) {
    RunOutOfMemory(job, cause, draft);
  } else if (status.break_kind() == v1::BREAK_KIND_NEEDS_SHARDING) {
    ShardOrRunOutOfMemory(job, cause, draft);
  } else if (!job.has_suspect_time()) {
    // Most likely a peer has died, and its agent is about to say so.
    *job.mutable_suspect_time() = ToTimestamp(draft.now());
    job.set_suspect_cause(cause);
  }
}

void NoteFewestWorkers(JobRecord& job, const WorkerRecord& worker, const v1::WorkerStatus& status,
                       Draft& draft) {
  if (!IsSharded(job.training()) || worker.state() != v1::WORKER_STATE_MEMBER ||
      status.generation() != job.generation().number()) {
    return;
  }
  // It is an estimate, which must not stop a job that runs.
  const int fewest = std::min(status.fewest_workers(), job.generation().members_size());
  if (fewest <= std::max(1, job.memory_floor())) return;
  job.set_memory_floor(fewest);
  draft.Record(job, v1::EVENT_KIND_NOTE,
               absl::StrFormat("the sharded state needs at least %d workers", fewest));
}

void NoteFailedSave(JobRecord& job, WorkerRecord& worker, const v1::WorkerStatus& status,
                    Draft& draft) {
  const int64_t generation = status.failed_save_generation();
  if (generation != job.generation().number() || generation == worker.failed_save_generation() ||
      worker.state() != v1::WORKER_STATE_MEMBER || job.saved_and_waiting()) {
    return;
  }
  worker.set_failed_save_generation(generation);
  const std::string cause =
      absl::StrCat(Describe(worker), " could not save: ", status.failed_save_cause());
  draft.Record(job, v1::EVENT_KIND_WARNING, cause);
  if (status.failed_save_was_final()) {
    job.mutable_failure()->set_cause(cause);
    EndJob(job, v1::JOB_STATE_FAILED, cause, draft.now());
  } else if (job.target() == v1::JOB_STATE_PAUSED) {
    job.set_target(v1::JOB_STATE_RUNNING);
    job.set_pause_error(cause);
  }
}

void AddCheckpoint(JobRecord& job, const v1::CommitCheckpointRequest& request, Draft& draft) {
  const v1::Checkpoint& checkpoint = request.checkpoint();
  auto& kept = *job.mutable_checkpoints();
  const int64_t last_step = kept.empty() ? -1 : kept.rbegin()->step();
  if (checkpoint.step() < last_step ||
      std::pair(request.generation(), checkpoint.step()) <=
          std::pair(job.checkpoint_generation(), last_step) ||
      (!kept.empty() && kept.rbegin()->uri() == checkpoint.uri())) {
    return;
  }
  NoteSaveForRollbacks(job, request);
  if (checkpoint.step() == last_step) kept.RemoveLast();
  *kept.Add() = checkpoint;
  *kept.rbegin()->mutable_time() = ToTimestamp(draft.now());
  job.set_checkpoint_generation(request.generation());
  // One slow save counts for the next twenty or so.
  if (request.save_seconds() > 0) {
    job.set_save_seconds(std::max(request.save_seconds(), 0.9 * job.save_seconds()));
  }
  ApplyRetention(job);
  ForgetMiss(job, checkpoint.step());
  RecordMilestonesPassedOver(job, last_step, checkpoint.step());
  // What is saved on the way to retrying an error is no sign that the error is past.
  const bool retrying = job.has_train_after() || job.failure().step() >= checkpoint.step() ||
                        request.generation() != job.generation().number();
  if (checkpoint.step() > last_step && (!request.parked() || !retrying) &&
      job.target() != v1::JOB_STATE_FAILED) {
    job.clear_failures();
    job.clear_failure();
  }
  draft.Record(job, v1::EVENT_KIND_CHECKPOINT,
               absl::StrFormat("saved step %d to %s", checkpoint.step(), checkpoint.uri()));
  draft.change().events.back().event.set_step(checkpoint.step());
}

}  // namespace

absl::Status Handle(const v1::JoinRequest& request, Draft& draft) {
  ASSIGN_OR_RETURN(const JobRecord* stored, JobOfLiveWorker(draft.cluster(), request.key()));
  JobRecord& job = draft.Edit(*stored);
  WorkerRecord& worker = *FindWorker(job, request.key().worker());
  if (!worker.joined()) {
    RETURN_IF_ERROR(TakeProgramPolicy(job, request.checkpoint(), draft));
    RETURN_IF_ERROR(TakeProgramSettings(job, request, draft));
  }
  worker.set_joined(true);
  worker.set_release(request.release());
  worker.set_platform(request.platform());
  worker.set_outlives_training(request.outlives_training());
  SkipNumbersInUse(job, request.stored_generation(), worker.id(), draft);
  if (request.left_witness() && !job.has_store_probe()) {
    job.mutable_store_probe()->set_worker(worker.id());
    job.mutable_store_probe()->set_node(worker.node());
  }
  if (!request.store_error().empty()) ExcludeForStore(job, worker, request.store_error(), draft);
  return absl::OkStatus();
}

absl::Status Handle(const v1::ReportWorkerRequest& report, Draft& draft) {
  ASSIGN_OR_RETURN(const JobRecord* stored, JobOfLiveWorker(draft.cluster(), report.key()));
  JobRecord& job = draft.Edit(*stored);
  WorkerRecord& worker = *FindWorker(job, report.key().worker());
  const v1::WorkerStatus& status = report.status();
  draft.change().worker_heartbeat = {job.id(), worker.id(), draft.now(), status};

  SkipNumbersInUse(job, status.generation(), worker.id(), draft);
  for (const v1::Notice& notice : report.notices()) RecordNotice(job, worker, notice, draft);
  if (status.ready() && worker.joined() && worker.state() == v1::WORKER_STATE_STARTING) {
    worker.set_state(v1::WORKER_STATE_READY);
    job.clear_failed_joins();
    if (!ExcludedNodes(job, draft.now()).contains(worker.node())) LiftExclusion(job, worker.node());
  }
  worker.set_settled_generation(std::max(worker.settled_generation(), status.settled_generation()));
  if (status.wants_to_leave() && !worker.leaving()) {
    worker.set_leaving(true);
    draft.Record(job, v1::EVENT_KIND_NOTE, Describe(worker) + " was sent SIGTERM and is leaving");
  }
  NoteBreak(job, worker, status, draft);
  NoteFewestWorkers(job, worker, status, draft);
  NoteFailedSave(job, worker, status, draft);
  return absl::OkStatus();
}

absl::Status Handle(const v1::CommitCheckpointRequest& request, Draft& draft) {
  ASSIGN_OR_RETURN(const JobRecord* stored, JobOfLiveWorker(draft.cluster(), request.key()));
  if (FindWorker(*stored, request.key().worker())->state() != v1::WORKER_STATE_MEMBER ||
      request.generation() > stored->generation().number()) {
    return absl::FailedPreconditionError("only a member of the current generation may commit");
  }
  // To accept this one would have the worker delete the milestones in between.
  if (request.previous_step() > SavedStep(*stored)) {
    return absl::OutOfRangeError("the coordinator has no record of the worker's earlier commits");
  }
  JobRecord& job = draft.Edit(*stored);
  AddCheckpoint(job, request, draft);
  // The rest of a program needs its main worker. If that may have gone, the next generation
  // finishes once more.
  const bool intact = request.generation() == job.generation().number() &&
                      request.generation() > job.broken_through();
  const bool outlives = FindWorker(job, request.key().worker())->outlives_training();
  if (request.finished() && job.has_own_recipe()) {
    EndJob(job, v1::JOB_STATE_FAILED,
           "it finished under its parent's settings, before it could take its own. Fork at an "
           "earlier step",
           draft.now());
  } else if (request.finished() && (intact || !outlives)) {
    job.clear_failure();
    EndJob(job, v1::JOB_STATE_SUCCEEDED, "", draft.now());
  } else if (request.parked() && request.generation() == job.generation().number()) {
    job.set_saved_and_waiting(true);
    if (request.checkpoint().step() >= NextStop(job).value_or(INT64_MAX)) ReachStop(job, draft);
  }
  return absl::OkStatus();
}

}  // namespace ballast
