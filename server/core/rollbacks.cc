#include "server/core/rollbacks.h"

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include "common/loss_spikes.h"
#include "common/proto.h"
#include "server/core/job.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

// With no checkpoint past them. It also bounds the slots that a strange program can be blamed on.
constexpr int kMostRollbacks = 3;

constexpr char kLikelyCauses[] =
    ". That came back after the job had gone back. Either the program changes its state on some "
    "workers only, as under `is_main` or in a forward pass, which `ballast check` shows; or a "
    "device computes wrongly. Then drain its node, or resume on 3 or more workers to find it";

int64_t TrustedStep(const JobRecord& job) {
  return job.has_trusted_step() ? job.trusted_step() : SavedStep(job);
}

bool HasComeBack(const JobRecord& job, const v1::Rollback& rollback) {
  // Each of these leaves out more steps, so none comes twice.
  if (rollback.cause() == v1::ROLLBACK_CAUSE_LOSS_SPIKE) return false;
  return job.rollbacks() >= kMostRollbacks ||
         (rollback.cause() == v1::ROLLBACK_CAUSE_DIFFERENCE && job.rollbacks() > 0 &&
          rollback.step() <= job.rollback_step());
}

void Withdraw(const JobRecord& job, const WorkerRecord& worker, int64_t step, Draft& draft) {
  NodeRecord& node = draft.Edit(*draft.cluster().node(worker.node()));
  (*node.mutable_withdrawn())[worker.slot()] =
      absl::StrFormat("it computed step %d of job %s wrongly", step, job.id());
  MarkWithdrawnSlots(node, *node.mutable_node());
  draft.Record(job, v1::EVENT_KIND_WARNING,
               absl::StrFormat("slot %2$s of %1$s, which rank %3$d had, is out of service. To put "
                               "it back: ballast drain %1$s --undo --slot %2$s",
                               worker.node(), worker.slot(), RankOf(worker)));
}

// Returns the last step that stays.
int64_t LeaveOutSteps(JobRecord& job, const v1::Rollback& rollback, Draft& draft) {
  const int64_t good = std::max(rollback.good_step(), SettingsStep(job));
  if (good > rollback.good_step()) {
    draft.EndSameBits(job, absl::StrFormat("a rollback could not go back past step %d, where the "
                                           "job's settings begin",
                                           good));
  }
  v1::StepRange& range = *job.mutable_training()->add_skip_steps();
  range.set_first(good + 1);
  range.set_last(std::max(good + 1, rollback.step()));
  *job.mutable_spec()->mutable_training()->mutable_skip_steps() = job.training().skip_steps();
  return good;
}

// For the jobs that began from one of its checkpoints after that step.
void EndPromiseOfBorrowers(const JobRecord& job, int64_t step, Draft& draft) {
  for (const auto& [serial, other] : draft.cluster().jobs()) {
    if (other->origin().step() > step &&
        absl::StrContains(other->origin().uri(), "/" + job.id() + "/")) {
      draft.EndSameBits(draft.Edit(*other), "it began from a checkpoint that an audit of job " +
                                                job.id() + " has since put in doubt");
    }
  }
}

// The oldest stays in any case, unless the job can start over.
void ForgetCheckpointsAfter(JobRecord& job, int64_t step, bool can_start_over) {
  auto& kept = *job.mutable_checkpoints();
  while (kept.size() > (can_start_over ? 0 : 1) && SavedStep(job) > step) kept.RemoveLast();
  job.set_adopt_from(job.generation().number() + 1);
  job.set_trusted_step(std::min(TrustedStep(job), SavedStep(job)));
  EraseIf(*job.mutable_missed_checkpoints(),
          [&](const v1::MissedCheckpoint& each) { return each.step() > SavedStep(job); });
}

}  // namespace

void RollBack(JobRecord& job, const v1::Rollback& rollback, const std::string& cause,
              Draft& draft) {
  const bool fails = HasComeBack(job, rollback);
  const bool is_spike = rollback.cause() == v1::ROLLBACK_CAUSE_LOSS_SPIKE;
  const int64_t good = is_spike ? LeaveOutSteps(job, rollback, draft)
                                : std::max(rollback.good_step(), TrustedStep(job));
  ForgetCheckpointsAfter(job, good, /*can_start_over=*/SettingsStep(job) == 0);
  if (!is_spike) EndPromiseOfBorrowers(job, good, draft);
  if (fails) {
    job.mutable_failure()->set_cause(cause + kLikelyCauses);
    EndJob(job, v1::JOB_STATE_FAILED, job.failure().cause(), draft.now());
    return;
  }
  for (const int id : rollback.faulty_workers()) {
    if (const WorkerRecord* worker = FindWorker(job, id))
      Withdraw(job, *worker, rollback.step(), draft);
  }
  if (!is_spike) {
    job.set_rollback_step(std::max(job.rollback_step(), rollback.step()));
    job.set_rollbacks(job.rollbacks() + 1);
  }
  draft.Record(job, v1::EVENT_KIND_ROLLBACK,
               absl::StrFormat("%s. The job goes back to step %d", cause, SavedStep(job)));
  draft.change().events.back().event.set_step(rollback.step());
  // New processes, because these may hold more that is wrong than the state.
  for (WorkerRecord& worker : *job.mutable_workers()) {
    StopWorker(worker, absl::ZeroDuration(), draft.now());
  }
  job.clear_store_probe();
}

void NoteSaveForRollbacks(JobRecord& job, const v1::CommitCheckpointRequest& request) {
  const int64_t step = request.checkpoint().step();
  const bool in_doubt = AuditInterval(job.training()) > 0 && !request.finished();
  job.set_trusted_step(std::max(TrustedStep(job), in_doubt ? request.verified_step() : step));
  if (step <= job.rollback_step()) return;
  job.clear_rollbacks();
  job.clear_rollback_step();
}

int64_t EarliestRollbackStep(const JobRecord& job) {
  if (job.training().on_loss_spike() != v1::LOSS_SPIKE_POLICY_ROLLBACK) return TrustedStep(job);
  // A rollback for one cause may be followed by one for the other.
  return std::max(SettingsStep(job), TrustedStep(job) - kStepsLeftOutForSpike);
}

void MarkWithdrawnSlots(const NodeRecord& record, v1::Node& node) {
  for (v1::Slot& slot : *node.mutable_slots()) {
    const auto found = record.withdrawn().find(slot.id());
    if (found != record.withdrawn().end() && slot.fault().empty()) slot.set_fault(found->second);
  }
}

}  // namespace ballast
