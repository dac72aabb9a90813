// The simulation's agents and workers. As over gRPC, a reply is read only by the call that it
// answers.

#include <absl/strings/str_cat.h>

#include <csignal>

#include "common/proto.h"
#include "server/core/job.h"
#include "server/core/views.h"
#include "tests/sim/invariants.h"
#include "tests/sim/world.h"

namespace ballast::sim {
namespace {

void Save(Worker& worker, bool waits) {
  v1::CommitCheckpointRequest& commit = worker.commit.emplace();
  *commit.mutable_key() = worker.key;
  commit.set_generation(worker.generation.number());
  commit.mutable_checkpoint()->set_step(worker.step);
  commit.mutable_checkpoint()->set_uri(
      absl::StrCat("/s/", worker.key.job_id(), "/", worker.generation.number(), "-", worker.step));
  commit.set_parked(waits);
  commit.set_finished(worker.step == kSteps);
  worker.saved_and_waiting = waits;
}

}  // namespace

Worker* World::FindWorker(const ProcessKey& key) {
  for (auto& [name, agent] : agents_) {
    if (const auto found = agent.workers.find(key); found != agent.workers.end())
      return &found->second;
  }
  return nullptr;
}

void World::End(Agent& agent, const ProcessKey& key, int signal) {
  v1::Process process;
  process.set_pid(1);
  process.mutable_exit()->set_signal(signal);
  process.set_reaped(true);
  agent.process_table.Update(key, process);
  agent.workers.erase(key);
}

void World::RunAgent(Agent& agent) {
  v1::ReportNodeRequest report;
  *report.mutable_node() = agent.node;
  report.set_incarnation(agent.incarnation);
  for (v1::Process& process : agent.process_table.Processes()) {
    process.set_master_port(1);
    *report.add_processes() = std::move(process);
  }
  Send([this, report] { Process(report).IgnoreError(); });

  const int64_t call = ++agent.poll;
  Send([this, &agent, call, incarnation = agent.incarnation] {
    const auto wanted = ViewAssignments(*cluster_, agent.node.name(), incarnation);
    if (!coordinator_up_ || !wanted.ok()) return;
    Send([this, &agent, call, incarnation, wanted] {
      if (agent.incarnation != incarnation || agent.poll != call) return;
      ++agent.poll;
      const ProcessTable::Actions actions = agent.process_table.Reconcile(*wanted);
      for (const ProcessKey& key : actions.kill) End(agent, key, SIGKILL);
      for (const ProcessKey& key : actions.terminate) End(agent, key, SIGTERM);
      for (const v1::Assignment& each : actions.start) Start(agent, each);
    });
  });
  for (auto next = agent.workers.begin(); next != agent.workers.end();)
    RunWorker(agent, (next++)->second);
}

void World::Start(Agent& agent, const v1::Assignment& assignment) {
  for (const auto& [key, other] : agent.workers) {
    Require(other.slot != assignment.slot(), "no slot runs two workers");
  }
  Worker& worker = agent.workers[KeyOf(assignment.key())] = {assignment.key(), assignment.slot()};
  if (!assignment.has_script()) return;
  worker.script_ticks = 1 + Pick(kSteps);
  v1::Process process;
  process.set_pid(1);
  agent.process_table.Update(KeyOf(assignment.key()), process);
}

void World::RunWorker(Agent& agent, Worker& worker) {
  if (worker.script_ticks) {
    if (--*worker.script_ticks == 0) End(agent, KeyOf(worker.key), 0);
    return;
  }
  if (worker.frozen) return;
  const v1::Generation& offered = worker.directive.generation();
  const bool newer = offered.number() > worker.generation.number();
  const bool member = Contains(offered.members(), worker.key.worker());
  if (worker.dismissed || (newer && !member && worker.generation.number() > 0)) {
    End(agent, KeyOf(worker.key), 0);
    return;
  }
  if (newer && member && offered.number() > worker.directive.broken_through()) {
    worker.generation = offered;
    worker.status.set_generation(offered.number());
    worker.saved_and_waiting = false;
  }
  if (worker.generation.number() > worker.directive.broken_through() && !worker.saved_and_waiting)
    Train(worker);
  Talk(agent, worker);
}

// The first member acts for the group, when all of it is there.
void World::Train(Worker& worker) {
  const v1::Generation& generation = worker.generation;
  std::vector<Worker*> group;
  for (const int id : generation.members()) {
    Worker* peer = FindWorker({worker.key.job_id(), id});
    if (peer == nullptr) {
      worker.status.set_broken_generation(generation.number());
      worker.status.set_break_kind(v1::BREAK_KIND_COLLECTIVE);
    }
    if (peer == nullptr || peer->frozen || peer->generation.number() != generation.number()) return;
    group.push_back(peer);
  }
  if (group[0] != &worker) return;
  int64_t step = std::ranges::max(group, {}, &Worker::step)->step;
  if (step < 0)
    step = generation.checkpoints().empty() ? 0 : generation.checkpoints().rbegin()->step();
  if (!generation.hold() && step < kSteps) ++step;
  for (Worker* peer : group) {
    peer->step = step;
    peer->holds_shards = !Contains(generation.handing_over(), peer->key.worker());
    peer->status.set_settled_generation(generation.number());
    const bool waits = generation.hold() || step == kSteps;
    if (waits || step % 4 == 0) Save(*peer, waits);
  }
}

void World::Talk(const Agent& agent, Worker& worker) {
  const ProcessKey key = KeyOf(worker.key);
  const auto call = [this, key](const ClusterEvent& event,
                                const std::function<void(Worker&)>& on_ok) {
    Send([=, this] {
      const absl::Status status = Process(event);
      Send([=, this] {
        Worker* caller = FindWorker(key);
        if (caller != nullptr && status.ok()) on_ok(*caller);
        if (caller != nullptr && absl::IsAborted(status)) caller->dismissed = true;
      });
    });
  };
  if (!worker.status.ready()) {
    v1::JoinRequest join;
    *join.mutable_key() = worker.key;
    join.set_release(agent.upgraded ? "0.10.0" : "0.9.0");
    call(join, [](Worker& caller) { caller.status.set_ready(true); });
  }
  v1::ReportWorkerRequest report;
  *report.mutable_key() = worker.key;
  *report.mutable_status() = worker.status;
  call(report, [](Worker&) {});
  if (worker.commit) {
    call(*worker.commit, [sent = worker.commit->checkpoint().uri()](Worker& caller) {
      if (caller.commit && caller.commit->checkpoint().uri() == sent) caller.commit.reset();
    });
  }
  Send([this, key, poll = ++worker.poll] {
    if (!coordinator_up_) return;
    const JobRecord& job = *cluster_->job(key.first);
    Send([this, key, poll, generation = job.generation(), broken = job.broken_through()] {
      Worker* caller = FindWorker(key);
      if (caller == nullptr || caller->poll != poll) return;
      ++caller->poll;
      *caller->directive.mutable_generation() = generation;
      caller->directive.set_broken_through(broken);
    });
  });
}

}  // namespace ballast::sim
