#include "tests/sim/invariants.h"

#include <ranges>
#include <stdexcept>

#include "common/proto.h"
#include "server/core/job.h"
#include "server/core/tokens.h"
#include "spec/defaults.h"
#include "tests/sim/world.h"

namespace ballast::sim {
namespace {

int64_t SavedStep(const JobRecord& job) {
  return job.checkpoints().empty() ? -1 : job.checkpoints().rbegin()->step();
}

bool HasFinishedRank(const JobRecord& job) {
  return IsPlainScript(job.spec()) && (job.generation().members_size() > job.workers_size() ||
                                       std::ranges::any_of(job.workers(), &WorkerRecord::done));
}

void CheckScript(const JobRecord& before, const JobRecord& after, const Change& change) {
  if (!HasFinishedRank(before) || before.generation().members().empty() ||
      !after.generation().members().empty() || after.target() != v1::JOB_STATE_RUNNING) {
    return;
  }
  Require(std::ranges::any_of(change.events,
                              [&](const JobEvent& each) {
                                const v1::EventKind kind = each.event.kind();
                                return each.job_id == after.id() &&
                                       (kind == v1::EVENT_KIND_FAILURE ||
                                        kind == v1::EVENT_KIND_WORKER_LOST ||
                                        kind == v1::EVENT_KIND_PREEMPTION);
                              }),
          "a finished rank is rerun only after a fault or a preemption");
}

// A cap that was lowered takes time to meet, but no worker is placed above it.
void CheckCaps(const Cluster& cluster, const Change& change) {
  std::map<std::string, int> held;
  std::set<std::string> grown;
  for (const auto& [serial, before] : cluster.active_jobs()) {
    const auto changed = change.jobs.find(before->id());
    const JobRecord& after = changed == change.jobs.end() ? *before : changed->second;
    held[after.owner()] += after.workers_size();
    if (after.next_worker_id() > before->next_worker_id()) grown.insert(after.owner());
  }
  for (const std::string& owner : grown) {
    Require(held[owner] <= SlotCap(cluster, owner).value_or(held[owner]), "no cap is exceeded");
  }
}

// The slots of `other` that `job` has no right to for its minimum.
int KeptFrom(const JobRecord& job, const JobRecord& other) {
  if (other.spec().priority() > job.spec().priority()) return other.workers_size();
  if (other.spec().priority() < job.spec().priority() || other.ticket() > job.ticket()) return 0;
  return HasFinishedRank(other) ? other.workers_size()
                                : std::min(other.workers_size(), FewestWorkers(other));
}

// What is left for the job, of the cluster's slots and of its owner's, if each job keeps `kept`.
template <typename Kept>
int Room(const Cluster& cluster, const JobRecord& job, Kept kept) {
  int slots = 0;
  for (const auto& [name, node] : cluster.nodes()) {
    if (!node.drained() && node.node().state() == v1::NODE_STATE_READY) {
      slots += node.node().slots_size();
    }
  }
  int cap = SlotCap(cluster, job.owner()).value_or(slots);
  for (const auto& [serial, other] : cluster.running_jobs()) {
    slots -= kept(*other);
    if (other->owner() == job.owner()) cap -= kept(*other);
  }
  return std::min(slots, cap);
}

}  // namespace

void Require(bool holds, const std::string& invariant) {
  if (!holds) throw std::logic_error(invariant);
}

void CheckChange(const Cluster& cluster, const ClusterEvent& event, const Change& change) {
  CheckCaps(cluster, change);
  for (const auto& [id, after] : change.jobs) {
    const JobRecord* before = cluster.job(id);
    if (before == nullptr) continue;
    Require(IsActive(*before) || after.state() == before->state() ||
                before->state() == v1::JOB_STATE_PAUSED,
            "finished jobs stay finished");
    Require(after.generation().number() >= before->generation().number(), "generations only rise");
    Require(SavedStep(after) >= SavedStep(*before), "an acknowledged checkpoint survives");
    Require(after.state() != v1::JOB_STATE_SUCCEEDED || SavedStep(after) == kSteps ||
                IsPlainScript(after.spec()),
            "success is saved");
    CheckScript(*before, after, change);
    std::set<std::string> releases;
    for (const int id : WorkersIn(after, v1::WORKER_STATE_MEMBER)) {
      releases.insert(FindWorker(after, id)->release());
    }
    Require(releases.size() <= 1, "no generation mixes releases");
    if (SavedStep(after) == SavedStep(*before)) continue;
    const auto* commit = std::get_if<v1::CommitCheckpointRequest>(&event);
    Require(commit != nullptr && Contains(before->generation().members(), commit->key().worker()),
            "only the current generation commits");
  }
}

void CheckSlots(const Cluster& cluster) {
  std::set<std::pair<std::string_view, std::string_view>> given;
  for (const auto& [serial, job] : cluster.jobs()) {
    for (const WorkerRecord& worker : job->workers()) {
      Require(given.emplace(worker.node(), worker.slot()).second, "no slot is given twice");
    }
  }
}

void CheckProgress(const Cluster& cluster, absl::Time now) {
  for (const auto& [serial, job] : cluster.running_jobs()) {
    // Slots are still changing hands.
    if (job->target() != v1::JOB_STATE_RUNNING || !std::ranges::all_of(job->workers(), IsStaying)) {
      return;
    }
  }
  for (const JobRecord* job : cluster.active_jobs() | std::views::values) {
    const int idle = Room(cluster, *job, [](const JobRecord& each) { return each.workers_size(); });
    Require(idle >= 0, "a lowered cap is met");
    if (now < FromTimestamp(job->start_after()) || HasFinishedRank(*job)) continue;
    // Room counts every node. The exclusions end once the world has healed.
    if (!job->excluded_nodes().empty()) continue;
    if (job->workers().empty()) {
      const int owed =
          Room(cluster, *job, [&](const JobRecord& each) { return KeptFrom(*job, each); });
      Require(owed < FewestWorkers(*job), "no job starves");
    } else {
      Require(idle == 0 || job->workers_size() == MostWorkers(*job), "no useful slot is idle");
    }
  }
}

}  // namespace ballast::sim
