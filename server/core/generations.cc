#include "server/core/generations.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "common/address.h"
#include "common/proto.h"
#include "common/text.h"
#include "server/core/job.h"
#include "server/core/releases.h"
#include "server/core/respecify.h"
#include "server/core/scripts.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

std::vector<int> Leavers(const JobRecord& job, std::vector<int> members) {
  std::erase_if(members, [&](int id) { return !FindWorker(job, id)->leaving(); });
  return members;
}

// Those of these members that are to give their shards to the rest. Nobody, if too few would stay.
std::vector<int> HandingOver(const JobRecord& job, const std::vector<int>& members) {
  if (!IsSharded(job.training()) || job.target() != v1::JOB_STATE_RUNNING) return {};
  std::vector<int> leavers = Leavers(job, members);
  if (std::ssize(members) - std::ssize(leavers) < FewestWorkers(job)) return {};
  return leavers;
}

// Whether the state would go with the leavers, because these members cannot take it on.
bool MustSaveToLeave(const JobRecord& job, const std::vector<int>& members) {
  const size_t leavers = Leavers(job, members).size();
  if (!IsSharded(job.training())) return leavers == members.size();
  return leavers > 0 && HandingOver(job, members).empty();
}

// Why these members must save and wait in place of training, or "".
std::string ReasonToSuspend(const JobRecord& job, const std::vector<int>& members, absl::Time now) {
  if (job.target() == v1::JOB_STATE_PAUSED) return "saving to pause";
  if (job.target() == v1::JOB_STATE_FAILED) return "saving before it fails";
  if (MustSaveToLeave(job, members)) return "saving to give up its slots";
  if (std::ssize(members) < FewestWorkers(job)) {
    return absl::StrCat("saving, then waiting for ", Count(FewestWorkers(job), "worker"));
  }
  return now < FromTimestamp(job.train_after()) ? "saving, then waiting to retry" : "";
}

void WarnOfLoopback(const JobRecord& job, Draft& draft) {
  std::map<bool, std::string> nodes;
  for (const WorkerRecord& worker : job.workers()) {
    const std::string& address = draft.cluster().node(worker.node())->node().address();
    nodes[IsLocal(JoinHostPort(address, 0))] = worker.node();
  }
  if (nodes.size() < 2) return;
  draft.Record(job, v1::EVENT_KIND_WARNING,
               absl::StrFormat("node %s has a loopback address, which node %s cannot reach. Start "
                               "its agent with --address",
                               nodes[true], nodes[false]));
}

// A node's workers are neighbours, so that they sum a whole part of the tree without the network.
// Nodes come in the order of their oldest members.
void RankByNode(const JobRecord& job, const std::vector<int>& members, v1::Generation& generation) {
  std::map<std::string, int> oldest;
  std::map<int, std::vector<int>> nodes;
  for (const int id : members) {
    nodes[oldest.try_emplace(FindWorker(job, id)->node(), id).first->second].push_back(id);
  }
  generation.clear_members();
  generation.clear_node_sizes();
  for (const auto& [first, ids] : nodes) {
    generation.mutable_members()->Add(ids.begin(), ids.end());
    generation.add_node_sizes(static_cast<int>(ids.size()));
  }
}

// Not as a worker joins, because one that is never admitted changes nothing.
void ComparePlatforms(JobRecord& job, const std::vector<int>& members, Draft& draft) {
  for (const int id : members) {
    const std::string& platform = FindWorker(job, id)->platform();
    if (job.platform().empty()) job.set_platform(platform);
    // It is empty for a worker that joined a coordinator of 0.2, which has compared it.
    if (platform.empty() || platform == job.platform()) continue;
    draft.EndSameBits(job, absl::StrFormat("started on %s, and now has a worker on %s",
                                           job.platform(), platform));
  }
}

// A retry saves just before the step that failed, so that mending the cause loses no work.
std::optional<int64_t> StepToSaveAt(const JobRecord& job) {
  const int64_t failed = job.failure().step();
  if (failed <= SavedStep(job)) return NextStop(job);
  return std::min(failed, NextStop(job).value_or(failed));
}

bool HasStaleStop(const JobRecord& job) {
  const v1::Generation& current = job.generation();
  return !current.hold() && current.has_pause_at_step() &&
         StepToSaveAt(job) != current.pause_at_step();
}

void Form(JobRecord& job, const std::vector<int>& members, bool recovery, Draft& draft) {
  ComparePlatforms(job, members, draft);
  const std::string suspension = ReasonToSuspend(job, members, draft.now());
  v1::Generation& generation = *job.mutable_generation();
  generation.set_number(generation.number() + 1);
  RankByNode(job, members, generation);
  generation.set_hold(!suspension.empty());
  generation.set_recovery(recovery);
  const std::vector<int> givers = HandingOver(job, members);
  generation.mutable_handing_over()->Assign(givers.begin(), givers.end());
  *generation.mutable_training() = job.training();
  *generation.mutable_checkpoints() = job.checkpoints();
  *generation.mutable_same_bits_ended_by() = job.same_bits_ended_by();
  generation.set_adopt_from(std::max(job.adopt_from(), job.checkpoint_generation()));
  generation.clear_pause_at_step();
  if (const auto step = StepToSaveAt(job)) generation.set_pause_at_step(*step);
  if (job.has_parent()) *generation.mutable_parent() = job.parent();
  job.set_saved_and_waiting(false);
  job.clear_suspect_time();
  if (suspension.empty()) job.clear_train_after();

  for (WorkerRecord& worker : *job.mutable_workers()) {
    if (std::ranges::binary_search(members, worker.id())) {
      worker.set_state(v1::WORKER_STATE_MEMBER);
      worker.set_generation(generation.number());
    } else if (worker.state() == v1::WORKER_STATE_MEMBER) {
      worker.set_state(v1::WORKER_STATE_DEPARTING);
    }
  }
  AssignRanks(job);
  std::string text =
      absl::StrFormat("generation %d: %s for %s", generation.number(),
                      Count(std::ssize(members), "worker"), Count(Replicas(job), "replica"));
  if (!givers.empty()) absl::StrAppend(&text, ", ", givers.size(), " handing over shards");
  if (!suspension.empty()) absl::StrAppend(&text, ", ", suspension);
  draft.Record(job, v1::EVENT_KIND_GENERATION, std::move(text));
  WarnOfLoopback(job, draft);
}

// Adds the ready workers, as far as there are replicas for them.
void AdmitNow(const JobRecord& job, std::vector<int>& members) {
  for (const int id : WorkersIn(job, v1::WORKER_STATE_READY)) {
    if (std::ssize(members) < Replicas(job) && FitsRelease(job, *FindWorker(job, id))) {
      members.push_back(id);
    }
  }
  std::ranges::sort(members);
}

// The same, but all in one go.
void Admit(const JobRecord& job, std::vector<int>& members) {
  const bool more_coming = !WorkersIn(job, v1::WORKER_STATE_STARTING).empty();
  if (!more_coming && job.target() == v1::JOB_STATE_RUNNING) AdmitNow(job, members);
}

void StartCold(JobRecord& job, Draft& draft) {
  job.mutable_generation()->clear_members();
  job.clear_suspect_time();
  job.set_broken_through(job.generation().number());
  std::vector<int> members;
  Admit(job, members);
  if (std::ssize(members) >= FewestWorkers(job)) Form(job, members, /*recovery=*/false, draft);
}

// Who carries on the state of a settled generation. Empty if nobody can.
std::vector<int> Successors(const JobRecord& job, std::vector<int> members) {
  if (job.target() != v1::JOB_STATE_RUNNING) return {};
  if (IsSharded(job.training()) &&
      !std::ranges::equal(Leavers(job, members), job.generation().handing_over())) {
    // A leaver may hold the only copy of a shard, so it stays for a generation in which it hands
    // over.
    AdmitNow(job, members);
    if (MustSaveToLeave(job, members)) members.clear();
    return members;
  }
  std::erase_if(members, [&](int id) { return FindWorker(job, id)->leaving(); });
  if (!members.empty()) Admit(job, members);
  return members;
}

void Evolve(JobRecord& job, const std::vector<int>& members, Draft& draft) {
  std::vector<int> next = Successors(job, members);
  if (next.empty()) {
    // Nobody will carry the state on in memory, so all stay until it is saved.
    const bool save_failed = std::ranges::any_of(members, [&](int id) {
      return FindWorker(job, id)->failed_save_generation() == job.generation().number();
    });
    // If it cannot be saved the slots are still owed, and the job goes back to its last checkpoint.
    if (job.saved_and_waiting() || save_failed) {
      for (const int id : members) StopWorker(*FindWorker(job, id), kExitGrace, draft.now());
      StartCold(job, draft);
      return;
    }
    next = members;
  }
  const v1::Generation& current = job.generation();
  if (next != members || current.hold() == ReasonToSuspend(job, next, draft.now()).empty() ||
      !std::ranges::equal(HandingOver(job, next), current.handing_over()) || HasStaleStop(job) ||
      CanonicalBytes(current.training()) != CanonicalBytes(job.training())) {
    Form(job, next, /*recovery=*/false, draft);
  }
}

// A worker that holds no state has nothing to hand over.
void DropUnwantedJoiners(JobRecord& job, absl::Time now) {
  for (WorkerRecord& worker : *job.mutable_workers()) {
    const bool joiner =
        worker.state() == v1::WORKER_STATE_STARTING || worker.state() == v1::WORKER_STATE_READY;
    if (joiner && (worker.leaving() || job.target() != v1::JOB_STATE_RUNNING)) {
      StopWorker(worker, absl::ZeroDuration(), now);
    }
  }
}

void SetState(JobRecord& job, Draft& draft) {
  v1::JobState state = job.target();
  if (!job.workers().empty()) {
    state = v1::JOB_STATE_RUNNING;
  } else if (job.target() == v1::JOB_STATE_RUNNING) {
    state = v1::JOB_STATE_QUEUED;
  }
  if (state == job.state()) return;
  job.set_state(state);
  const bool explain = !IsActive(job) && !job.message().empty();
  draft.Record(job, v1::EVENT_KIND_STATE, ShortName(state) + (explain ? ": " + job.message() : ""));
}

}  // namespace

bool IsSettled(const JobRecord& job) {
  // A script's ranks meet by themselves, and those that have finished are not missing.
  if (IsPlainScript(job.spec())) return true;
  return std::ranges::all_of(job.generation().members(), [&](int id) {
    const WorkerRecord* worker = FindWorker(job, id);
    return worker != nullptr && worker->settled_generation() == job.generation().number();
  });
}

void Reconcile(JobRecord& job, Draft& draft) {
  if (!IsPlainScript(job.spec())) ChooseRelease(job, draft);
  DropUnwantedJoiners(job, draft.now());
  const std::vector<int> members = WorkersIn(job, v1::WORKER_STATE_MEMBER);
  if (IsPlainScript(job.spec())) {
    ReconcileScript(job, draft);
  } else if (members.empty()) {
    StartCold(job, draft);
  } else if (job.broken_through() >= job.generation().number()) {
    Form(job, members, /*recovery=*/true, draft);
  } else if (IsSettled(job) && !job.has_suspect_time()) {
    Evolve(job, members, draft);
  }
  SetState(job, draft);
}

}  // namespace ballast
