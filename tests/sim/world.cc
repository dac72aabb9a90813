#include "tests/sim/world.h"

#include <absl/strings/str_format.h>

#include <csignal>

#include "common/proto.h"
#include "common/status.h"
#include "server/core/job.h"
#include "spec/defaults.h"
#include "tests/sim/invariants.h"
#include "tests/support/helpers.h"

namespace ballast::sim {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(250);
constexpr int kJobs = 5;
constexpr char kCappedOwner[] = "capped";

}  // namespace

std::map<std::string, int>& World::Fired() {
  static std::map<std::string, int> fired;
  return fired;
}

World::World(int seed) : random_(seed) {
  RestartCoordinator();
  SetCap();
  for (const char* name : {"a", "b", "c"}) {
    v1::Node& node = agents_[name].node;
    node.set_name(name);
    node.set_state(v1::NODE_STATE_READY);
    for (int i = 1 + Pick(3); i > 0; --i) node.add_slots()->set_id(absl::StrCat("cpu", i));
  }
}

bool World::Fires(const char* fault, int one_in) {
  if (!faults_ || Pick(one_in) != 0) return false;
  ++Fired()[fault];
  return true;
}

void World::Send(const std::function<void()>& delivery) {
  if (Fires("lost message", 10)) return;
  in_flight_.emplace(now_ + (Fires("late message", 15) ? kTick * Pick(20) : absl::ZeroDuration()),
                     delivery);
  if (Fires("repeated message", 15)) in_flight_.emplace(now_ + (kTick * Pick(20)), delivery);
}

absl::Status World::Process(const ClusterEvent& event) {
  if (!coordinator_up_) return absl::UnavailableError("down");
  ASSIGN_OR_RETURN(const Change change, Decide(*cluster_, event, now_));
  CheckChange(*cluster_, event, change);
  if (std::holds_alternative<Tick>(event) && !change.durable()) CheckProgress(*cluster_, now_);
  for (const auto& [id, job] : change.jobs) {
    if (const JobRecord* before = cluster_->job(id)) CheckDepartures(*before, job);
    saved_.jobs[id] = job;
  }
  for (const auto& [name, node] : change.nodes) saved_.nodes[name] = node;
  for (const auto& [name, token] : change.tokens) saved_.tokens[name] = token;
  cluster_->Apply(change);
  if (std::holds_alternative<Submit>(event)) accepted_.insert(change.subject);
  CheckSlots(*cluster_);
  for (const std::string& id : accepted_)
    Require(cluster_->job(id) != nullptr, "accepted jobs survive");
  return absl::OkStatus();
}

// Judges by what the workers really hold, and not by what the coordinator believes.
void World::CheckDepartures(const JobRecord& before, const JobRecord& after) {
  if (!IsSharded(before.training())) return;
  for (const int id : WorkersIn(before, v1::WORKER_STATE_MEMBER)) {
    const WorkerRecord* record = ballast::FindWorker(after, id);
    const Worker* worker = FindWorker({before.id(), id});
    const bool planned =
        record != nullptr && record->state() != v1::WORKER_STATE_MEMBER && !record->kill();
    if (!planned || worker == nullptr) continue;
    const bool saved =
        !after.checkpoints().empty() && after.checkpoints().rbegin()->step() >= worker->step;
    Require(!worker->holds_shards || saved, "a planned change drops no shard that is not saved");
    if (!worker->holds_shards) {
      ++Fired()["left after handing over"];
    } else if (after.target() == v1::JOB_STATE_RUNNING) {
      ++Fired()["left after saving"];
    }
  }
}

void World::RestartCoordinator() {
  cluster_ = std::make_unique<Cluster>(
      ClusterOptions{.store = "/s", .heartbeat_timeout = absl::Seconds(2)});
  cluster_->Apply(saved_);
  coordinator_up_ = true;
  Must(Process(Restart{}));
}

// Never below a job's minimum, so that every job can finish.
void World::SetCap() {
  const std::string name = absl::StrFormat("name: '%s' ", kCappedOwner);
  Process(FromText<v1::RevokeTokenRequest>(name)).IgnoreError();
  const std::string token = absl::StrCat(name, "role: ROLE_USER max_slots: ", 3 + Pick(3));
  Process(AddToken{FromText<v1::Token>(token), "hash"}).IgnoreError();
}

void World::Disturb() {
  if (Fires("coordinator killed", 40)) coordinator_up_ = false;
  if (!coordinator_up_ && Pick(6) == 0) RestartCoordinator();
  for (auto& [name, agent] : agents_) {
    if (agent.up && Fires("agent killed", 100)) {
      agent = {agent.node, agent.incarnation + 1, agent.upgraded || Fires("agent upgraded", 2)};
      agent.up = false;
    }
    agent.up = agent.up || Pick(8) == 0;
    if (agent.workers.empty()) continue;
    const auto victim =
        std::next(agent.workers.begin(), Pick(static_cast<int>(agent.workers.size())));
    if (Fires("worker frozen", 100)) victim->second.frozen = true;
    if (Fires("worker thawed", 10)) victim->second.frozen = false;
    if (Fires("worker terminated", 100)) victim->second.status.set_wants_to_leave(true);
    const v1::Generation& generation = victim->second.generation;
    v1::WorkerStatus& status = victim->second.status;
    if (IsSharded(generation.training())) {
      if (Fires("memory estimate", 50)) status.set_fewest_workers(1 + Pick(3));
    } else if (generation.number() > 0 && Fires("needs sharding", 100)) {
      status.set_broken_generation(generation.number());
      status.set_break_kind(v1::BREAK_KIND_NEEDS_SHARDING);
    }
    if (Fires("worker killed", 50)) End(agent, ProcessKey(victim->first), SIGKILL);
  }
}

void World::Interfere() {
  const std::string job = absl::StrCat("j", Pick(kJobs));
  const std::string about = absl::StrFormat("job: '%s' ", job);
  const std::string range =
      absl::StrFormat("workers { min: %d max: %d }", 1 + Pick(3), 3 + Pick(2));
  const auto ask = [this](const ClusterEvent& event) {
    Send([this, event] { Process(event).IgnoreError(); });
  };
  if (Fires("submit", 5)) {
    const char* sharding = Pick(2) == 0 ? "sharding: SHARDING_OPTIMIZER" : "";
    const std::string program =
        Pick(3) == 0
            ? absl::StrCat("launch: ", Pick(2) == 0 ? "LAUNCH_TORCHRUN" : "LAUNCH_PER_NODE")
            : absl::StrFormat(
                  "training { replicas: 4 global_batch: 8 steps: %d optimizer { kind: 2 } %s }",
                  kSteps, sharding);
    const int priority = Pick(2);
    ask(Submit{FromText<v1::SubmitJobRequest>(absl::StrFormat(
                   "request_id: '%s' spec { command: 'x' %s priority: %d max_restarts: 1000 "
                   "timeouts { startup_seconds: 20 } %s }",
                   job, range, priority, program)),
               job, Pick(3) == 0 ? kAdminName : kCappedOwner});
  }
  if (Fires("new cap", 50)) SetCap();
  if (Fires("resize", 15)) ask(FromText<v1::ResizeJobRequest>(about + range));
  if (Fires("cancel", 150)) ask(FromText<v1::CancelJobRequest>(about));
  if (Fires("pause", 25)) ask(FromText<v1::PauseJobRequest>(about));
  const JobRecord* record = cluster_->job(job);
  if (record != nullptr && record->state() == v1::JOB_STATE_PAUSED && Fires("resume", 3)) {
    Process(FromText<v1::ResumeJobRequest>(about)).IgnoreError();
  }
  if (Fires("drain", 30)) {
    Process(FromText<v1::DrainNodeRequest>(absl::StrCat("node: 'a' undo: ", Pick(2))))
        .IgnoreError();
  }
}

void World::Advance(bool faults) {
  faults_ = faults;
  now_ += kTick;
  if (faults) {
    Disturb();
    Interfere();
  }
  for (auto& [name, agent] : agents_) {
    if (agent.up) RunAgent(agent);
  }
  while (!in_flight_.empty() && in_flight_.begin()->first <= now_) {
    in_flight_.extract(in_flight_.begin()).mapped()();
  }
  Process(Tick{}).IgnoreError();
}

void World::Heal() {
  if (!coordinator_up_) RestartCoordinator();
  for (auto& [name, agent] : agents_) {
    if (!agent.upgraded) agent = {agent.node, agent.incarnation + 1, /*upgraded=*/true};
    agent.up = true;
  }
  Process(FromText<v1::DrainNodeRequest>("node: 'a' undo: true")).IgnoreError();
  for (const std::string& id : accepted_) {
    if (cluster_->job(id)->state() != v1::JOB_STATE_PAUSED) continue;
    Must(Process(FromText<v1::ResumeJobRequest>("job: '" + id + "'")));
  }
}

bool World::AllFinished() const {
  return std::ranges::all_of(agents_,
                             [](const auto& each) { return each.second.workers.empty(); }) &&
         std::ranges::all_of(cluster_->jobs(), [](const auto& each) {
           const v1::JobState state = each.second->state();
           return state == v1::JOB_STATE_SUCCEEDED || state == v1::JOB_STATE_CANCELLED;
         });
}

}  // namespace ballast::sim
