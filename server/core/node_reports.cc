// The rule for what agents report.

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <array>
#include <csignal>
#include <cstring>

#include "common/proto.h"
#include "common/text.h"
#include "server/core/backups.h"
#include "server/core/exclusions.h"
#include "server/core/failures.h"
#include "server/core/job.h"
#include "server/core/rollbacks.h"
#include "server/core/rules.h"
#include "server/core/scripts.h"

namespace ballast {
namespace {

constexpr size_t kLongestQuote = 300;

// A script that was written for torchrun fails at the first of its variables that it reads.
bool NeedsTorchrun(std::string_view error) {
  return std::ranges::any_of(std::array{"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"},
                             [&](const char* name) { return absl::StrContains(error, name); });
}

std::pair<Blame, std::string> Judge(const v1::Exit& exit, const WorkerRecord& worker) {
  switch (exit.note().kind()) {
    case v1::EXIT_KIND_LEFT:
      return {Blame::kCluster, "left: " + exit.note().cause()};
    case v1::EXIT_KIND_PERMANENT:
      return {Blame::kPermanent, "failed: " + exit.note().cause()};
    case v1::EXIT_KIND_ERROR:
      return {Blame::kError, "failed: " + exit.note().cause()};
    default:
      break;
  }
  // A script that signals itself would otherwise be restarted for ever.
  if (exit.signal() == SIGTERM && !worker.has_script())
    return {Blame::kCluster, "left: it was sent SIGTERM"};
  if (exit.signal() != 0) {
    return {Blame::kCrash, absl::StrFormat("was killed by signal %d (%s)", exit.signal(),
                                           strsignal(exit.signal()))};
  }
  const std::string status = absl::StrCat("exited with status ", exit.code());
  if (worker.joined() || worker.has_script()) return {Blame::kError, status};
  const std::string early = status + " without joining the job";
  if (exit.code() == 0) return {Blame::kPermanent, early + kLaunchHint};
  if (exit.log_tail().empty()) return {Blame::kError, early};
  const std::string& last_line = *exit.log_tail().rbegin();
  return {Blame::kError, absl::StrCat(early, ": ", ValidUtf8(last_line.substr(0, kLongestQuote)),
                                      NeedsTorchrun(last_line) ? kLaunchHint : "")};
}

void NoteExit(JobRecord& job, WorkerRecord& worker, const v1::Exit& exit, Draft& draft) {
  const bool clean = exit.code() == 0 && exit.signal() == 0 && !exit.has_note();
  if (clean && worker.has_script() && worker.state() == v1::WORKER_STATE_MEMBER) {
    worker.set_done(true);
    return;
  }
  if (clean && (worker.state() == v1::WORKER_STATE_DEPARTING || worker.finishing())) {
    worker.clear_finishing();
    StopWorker(worker, absl::ZeroDuration(), draft.now());
    return;
  }
  if (exit.note().store_unusable() && worker.state() != v1::WORKER_STATE_STOPPING &&
      ExcludeForStore(job, worker, exit.note().cause(), draft)) {
    return;
  }
  auto [blame, cause] = Judge(exit, worker);
  // A batch system signals every process of a node, and a script may exit in any way on that.
  const v1::NodeState state = draft.Current(*draft.cluster().node(worker.node())).node().state();
  if (state != v1::NODE_STATE_READY && (blame == Blame::kCluster || worker.has_script())) {
    blame = Blame::kNobody;
    cause = "left, because its agent was asked to stop";
  }
  v1::Failure failure;
  failure.set_cause(std::move(cause));
  *failure.mutable_log_tail() = exit.log_tail();
  if (exit.note().has_step()) failure.set_step(exit.note().step());
  LoseWorker(job, worker, blame, std::move(failure), draft);
}

void NoteProcess(const std::string& node, const v1::Process& process, Draft& draft) {
  const JobRecord* stored = draft.cluster().job(process.key().job_id());
  if (stored == nullptr) return;
  if (process.key().worker() >= draft.Current(*stored).next_worker_id()) {
    SkipNumbersInUse(draft.Edit(*stored), /*generation=*/0, process.key().worker(), draft);
  }
  const WorkerRecord* known = FindWorker(draft.Current(*stored), process.key().worker());
  if (known == nullptr || known->node() != node) return;
  const bool newly_stray =
      !process.stray_gpus().empty() && !known->stray_gpu_reported() && !known->has_script();
  if (known->pid() == process.pid() && !process.has_exit() && !newly_stray) return;

  JobRecord& job = draft.Edit(*stored);
  WorkerRecord& worker = *FindWorker(job, process.key().worker());
  if (process.pid() != 0 && worker.pid() != 0 && process.pid() != worker.pid()) {
    // Its agent had forgotten it, and has started it again for a coordinator that had not.
    LoseWorker(job, worker, Blame::kCluster, "had ended since the coordinator's backup", draft);
  }
  if (process.pid() != 0) worker.set_pid(process.pid());
  // It has no pid if it has failed the store check.
  if (process.pid() != 0 && process.master_port() != 0) ReleaseOtherRanks(job, worker, process);
  if (newly_stray) {
    worker.set_stray_gpu_reported(true);
    draft.Record(job, v1::EVENT_KIND_WARNING,
                 absl::StrFormat("%s holds memory on %s, which is not its own GPU. Its own is "
                                 "cuda:0; look for another device index in the job's code",
                                 Describe(worker), absl::StrJoin(process.stray_gpus(), ", ")));
  }
  if (process.has_exit()) NoteExit(job, worker, process.exit(), draft);
  if (process.has_exit() && process.reaped()) {
    EraseIf(*job.mutable_workers(),
            [&](const WorkerRecord& each) { return each.id() == process.key().worker(); });
  }
}

void LoseWorkersOnFaultySlots(const v1::Node& node, Draft& draft) {
  for (const v1::Slot& slot : node.slots()) {
    if (slot.fault().empty()) continue;
    for (const std::string& id : draft.cluster().JobsOn(node.name())) {
      JobRecord& job = draft.Edit(*draft.cluster().job(id));
      for (WorkerRecord& worker : *job.mutable_workers()) {
        if (worker.node() != node.name() || worker.slot() != slot.id()) continue;
        LoseWorker(job, worker, Blame::kCluster, "lost its GPU: " + slot.fault(), draft);
      }
    }
  }
}

}  // namespace

absl::Status Handle(const v1::ReportNodeRequest& report, Draft& draft) {
  const std::string& name = report.node().name();
  if (name.empty()) return absl::InvalidArgumentError("node.name: is required");
  const NodeRecord* known = draft.cluster().node(name);
  if (known != nullptr && known->incarnation() != report.incarnation()) {
    // A lost node's name is free for any agent, even one whose clock has gone back.
    if (known->incarnation() > report.incarnation() &&
        known->node().state() != v1::NODE_STATE_LOST) {
      return absl::AbortedError("a newer agent has taken the node name " + name);
    }
    LoseNode(*known, "was lost with its node: its agent was restarted", draft);
    LiftExclusions(name, draft);
  }

  NodeRecord& record = known != nullptr ? draft.Edit(*known) : draft.change().nodes[name];
  record.set_incarnation(report.incarnation());
  record.clear_lost_time();
  *record.mutable_node() = report.node();
  for (v1::Slot& slot : *record.mutable_node()->mutable_slots()) slot.clear_memory_used_bytes();
  MarkWithdrawnSlots(record, *record.mutable_node());
  draft.change().node_heartbeat = {draft.now(), report.node()};

  // First, so that an exit that a bad GPU caused is not blamed on the job.
  LoseWorkersOnFaultySlots(report.node(), draft);
  for (const v1::Process& process : report.processes()) NoteProcess(name, process, draft);
  if (report.node().state() == v1::NODE_STATE_LOST) {
    LoseNode(record, "was killed, because its agent stopped", draft);
    record.mutable_node()->set_stopped(true);
  }
  return absl::OkStatus();
}

}  // namespace ballast
