#include "server/core/scripts.h"

#include <absl/strings/str_format.h>

#include "common/proto.h"
#include "common/text.h"
#include "server/core/job.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

void Launch(JobRecord& job, Draft& draft) {
  std::map<std::string, std::vector<WorkerRecord*>> nodes;
  for (WorkerRecord& worker : *job.mutable_workers()) nodes[worker.node()].push_back(&worker);
  v1::Generation& generation = *job.mutable_generation();

  v1::ScriptPlace place;
  place.set_per_node(job.spec().launch() == v1::LAUNCH_PER_NODE);
  place.set_world_size(job.workers_size());
  place.set_node_count(static_cast<int>(nodes.size()));
  place.set_master_address(
      draft.Current(*draft.cluster().node(nodes.begin()->first)).node().address());
  place.set_restart_count(static_cast<int>(generation.number()));
  place.set_max_restarts(MaxRestarts(job.spec()));
  place.set_checkpoint_folder(job.checkpoint_folder());
  place.set_probe_worker(job.store_probe().worker());
  place.set_probe_node(job.store_probe().node());
  // The job may have had another launch before it was resumed.
  generation.clear_hold();
  generation.clear_recovery();
  generation.clear_node_sizes();
  generation.set_number(generation.number() + 1);
  for (const auto& [name, workers] : nodes) {
    place.clear_node_slots();
    for (const WorkerRecord* worker : workers) place.add_node_slots(worker->slot());
    for (WorkerRecord* worker : workers) {
      *worker->mutable_script() = place;
      worker->set_rank(place.rank());
      if (place.per_node() && worker != workers[0]) worker->set_rides_with(workers[0]->id());
      worker->set_state(v1::WORKER_STATE_MEMBER);
      worker->set_generation(generation.number());
      worker->set_settled_generation(generation.number());
      place.set_rank(place.rank() + 1);
    }
    place.set_node_rank(place.node_rank() + 1);
  }
  for (const WorkerRecord& worker : job.workers()) generation.add_members(worker.id());
  draft.Record(
      job, v1::EVENT_KIND_GENERATION,
      absl::StrFormat("generation %d: %s on %s", generation.number(),
                      Count(place.world_size(), "slot"), Count(place.node_count(), "node")));
}

void DropStrandedRiders(JobRecord& job) {
  std::set<int> stranded;
  for (const WorkerRecord& worker : job.workers()) {
    if (worker.has_rides_with() && FindWorker(job, worker.rides_with()) == nullptr) {
      stranded.insert(worker.id());
    }
  }
  EraseIf(*job.mutable_workers(),
          [&](const WorkerRecord& each) { return stranded.contains(each.id()); });
}

}  // namespace

void ReconcileScript(JobRecord& job, Draft& draft) {
  DropStrandedRiders(job);
  if (!WorkersIn(job, v1::WORKER_STATE_STARTING).empty()) Launch(job, draft);
  if (job.generation().members().empty()) return;

  const auto& workers = job.workers();
  const bool whole = job.broken_through() < job.generation().number();
  if (whole && job.target() == v1::JOB_STATE_RUNNING &&
      std::ranges::all_of(workers, [](const auto& w) { return w.done() || w.has_rides_with(); })) {
    job.clear_failure();
    EndJob(job, v1::JOB_STATE_SUCCEEDED, "", draft.now());
  }
  if (whole && job.target() == v1::JOB_STATE_RUNNING && std::ranges::all_of(workers, IsStaying)) {
    return;
  }
  for (WorkerRecord& worker : *job.mutable_workers()) {
    StopWorker(worker, StopTimeout(job.spec()), draft.now());
  }
  job.mutable_generation()->clear_members();
  job.set_broken_through(job.generation().number());
}

void ReleaseOtherRanks(JobRecord& job, const WorkerRecord& worker, const v1::Process& process) {
  if (!worker.has_script() || worker.script().rank() != 0) return;
  if (process.left_store_probe()) {
    job.mutable_store_probe()->set_worker(worker.id());
    job.mutable_store_probe()->set_node(worker.node());
  }
  for (WorkerRecord& each : *job.mutable_workers()) {
    each.mutable_script()->set_master_port(process.master_port());
    each.mutable_script()->set_probe_worker(job.store_probe().worker());
    each.mutable_script()->set_probe_node(job.store_probe().node());
  }
}

bool IsAssignable(const WorkerRecord& worker) {
  if (worker.has_rides_with()) return false;
  return worker.script().rank() == 0 || worker.script().master_port() != 0 ||
         worker.state() == v1::WORKER_STATE_STOPPING;
}

}  // namespace ballast
