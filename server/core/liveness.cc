// Rules for the passing of time.

#include <absl/strings/str_format.h>

#include "common/proto.h"
#include "common/text.h"
#include "server/core/failures.h"
#include "server/core/generations.h"
#include "server/core/job.h"
#include "server/core/rules.h"
#include "server/core/scheduler.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

// How long every member must outlive a failed collective before no death can explain it.
constexpr absl::Duration kSuspicionTime = absl::Seconds(2);
// Pods come and go under new names, so lost nodes cannot be listed for ever.
constexpr absl::Duration kLostNodeMemory = absl::Hours(24);

template <typename Heartbeat>
bool IsSilent(const Heartbeat* heartbeat, absl::Time since, Draft& draft) {
  const Cluster& cluster = draft.cluster();
  since = std::max(since, draft.change().listening_since.value_or(cluster.listening_since()));
  if (heartbeat != nullptr) since = std::max(since, heartbeat->time);
  return draft.now() - since > cluster.options().heartbeat_timeout;
}

std::string Silence(const Draft& draft) {
  return "no heartbeat for " + absl::FormatDuration(draft.cluster().options().heartbeat_timeout);
}

// Whether time can do nothing to the job just now, as is so for nearly all, nearly always.
bool IsCalm(const JobRecord& job, Draft& draft) {
  if (job.has_suspect_time() || (job.has_train_after() && !IsPlainScript(job.spec()))) return false;
  return std::ranges::all_of(job.workers(), [&](const WorkerRecord& worker) {
    if (worker.state() != v1::WORKER_STATE_MEMBER) return false;
    if (worker.has_script()) return true;
    const WorkerHeartbeat* heartbeat = draft.cluster().heartbeat(job.id(), worker.id());
    return heartbeat != nullptr && !heartbeat->status.stalled() &&
           !IsSilent(heartbeat, absl::InfinitePast(), draft);
  });
}

void CheckWorker(JobRecord& job, WorkerRecord& worker, Draft& draft) {
  if (worker.state() == v1::WORKER_STATE_STOPPING) {
    // As for a plain script, nothing says how long the rest of a program may take.
    if (!worker.finishing() && draft.now() >= FromTimestamp(worker.kill_time())) {
      worker.set_kill(true);
    }
    return;
  }
  if (worker.has_script()) return;  // It sends no heartbeats.
  const WorkerHeartbeat* heartbeat = draft.cluster().heartbeat(job.id(), worker.id());
  const absl::Time placed = FromTimestamp(worker.place_time());
  // A program may work for a long time before it calls the worker library and starts to beat.
  if (heartbeat != nullptr || worker.state() != v1::WORKER_STATE_STARTING) {
    if (IsSilent(heartbeat, placed, draft)) {
      LoseWorker(job, worker, Blame::kCluster, "is frozen or cut off: " + Silence(draft), draft);
      return;
    }
  }
  if (worker.state() == v1::WORKER_STATE_STARTING) {
    const absl::Duration limit = StartupTimeout(job.spec());
    if (draft.now() - std::max(placed, draft.cluster().listening_since()) > limit) {
      LoseWorker(job, worker, Blame::kCrash,
                 absl::StrFormat("was not ready after %s. If it needs longer, raise "
                                 "timeouts.startup_seconds%s",
                                 absl::FormatDuration(limit), worker.joined() ? "" : kLaunchHint),
                 draft);
    }
  } else if (heartbeat != nullptr && heartbeat->status.stalled() &&
             !heartbeat->status.waiting_for_peers()) {
    LoseWorker(job, worker, Blame::kCrash,
               absl::StrFormat("hung while %s, and any others were waiting for it. If it needs "
                               "longer, raise the job's timeouts",
                               heartbeat->status.activity()),
               draft);
  }
}

// Finds a generation that is stuck or broken although each of its members is alive.
void CheckGeneration(JobRecord& job, Draft& draft) {
  const v1::Generation& generation = job.generation();
  if (generation.members().empty() || job.broken_through() >= generation.number()) return;
  const auto all_members = [&](auto holds) {
    return std::ranges::all_of(generation.members(), [&](int id) {
      const WorkerHeartbeat* heartbeat = draft.cluster().heartbeat(job.id(), id);
      return heartbeat != nullptr && holds(*heartbeat);
    });
  };
  const absl::Time cleared = FromTimestamp(job.suspect_time()) + kSuspicionTime;
  if (job.has_suspect_time() &&
      all_members([&](const WorkerHeartbeat& heartbeat) { return heartbeat.time > cleared; })) {
    FailGeneration(job, job.suspect_cause(), draft);
  } else if (all_members([&](const WorkerHeartbeat& heartbeat) {
               return heartbeat.status.stalled() &&
                      heartbeat.status.generation() == generation.number();
             })) {
    FailGeneration(job, "every worker is waiting for the others. Check the network between them",
                   draft);
  }
}

}  // namespace

absl::Status Handle(const Tick& /*tick*/, Draft& draft) {
  const Cluster& cluster = draft.cluster();
  draft.change().tick_time = draft.now();
  // A coordinator that was itself frozen, or whose clock jumped, cannot tell who was silent.
  if (absl::AbsDuration(draft.now() - cluster.tick_time()) >
      cluster.options().heartbeat_timeout / 2) {
    draft.change().listening_since = draft.now();
  }
  for (const auto& [name, node] : cluster.nodes()) {
    if (node.node().state() != v1::NODE_STATE_LOST) {
      if (IsSilent(cluster.heartbeat(name), absl::InfinitePast(), draft)) {
        LoseNode(node,
                 cluster.heartbeat(name) != nullptr
                     ? "was lost with its node: " + Silence(draft)
                     : "is gone: its node has not been heard since the coordinator restarted",
                 draft);
      }
    } else if (!node.has_lost_time()) {
      *draft.Edit(node).mutable_lost_time() = ToTimestamp(draft.now());
    } else if (!node.drained() && node.withdrawn().empty() &&
               draft.now() - FromTimestamp(node.lost_time()) > kLostNodeMemory) {
      draft.change().forgotten_nodes.push_back(name);
    }
  }
  for (const auto& [serial, stored] : cluster.running_jobs()) {
    if (IsCalm(*stored, draft)) continue;
    JobRecord& job = draft.Edit(*stored);
    for (WorkerRecord& worker : *job.mutable_workers()) CheckWorker(job, worker, draft);
    if (!WorkersIn(job, v1::WORKER_STATE_MEMBER).empty()) CheckGeneration(job, draft);
  }
  Schedule(draft);
  return absl::OkStatus();
}

absl::Status Handle(const Restart& /*restart*/, Draft& draft) {
  draft.change().listening_since = draft.now();
  for (const auto& [serial, job] : draft.cluster().active_jobs()) {
    // The rendezvous store was in memory, so members that were still meeting must start again.
    if (!IsSettled(*job)) draft.Edit(*job).set_broken_through(job->generation().number());
  }
  return absl::OkStatus();
}

}  // namespace ballast
