#include "tests/support/core_fixture.h"

#include <absl/strings/str_format.h>

#include "common/status.h"
#include "server/core/views.h"

namespace ballast {
namespace {

std::string KeyText(const std::string& id, int worker) {
  return absl::StrFormat("key { job_id: '%s' worker: %d } ", id, worker);
}

}  // namespace

absl::Status CoreTest::Try(const ClusterEvent& event) {
  ASSIGN_OR_RETURN(const Change change, Decide(cluster_, event, now_));
  cluster_.Apply(change);
  if (change.durable()) ++changes_;
  for (const JobEvent& each : change.events) events_.push_back(each.event.message());
  return absl::OkStatus();
}

void CoreTest::AddNode(const std::string& name, const std::string& slots) {
  Do(FromText<v1::ReportNodeRequest>(absl::StrFormat(
      "node { name: '%s' state: NODE_STATE_READY %s } incarnation: 1", name, slots)));
}

void CoreTest::AddNode(const std::string& name, int cpu_slots) {
  std::string slots;
  for (int i = 0; i < cpu_slots; ++i) {
    absl::StrAppendFormat(&slots, "slots { id: 'cpu%d' device: DEVICE_CPU } ", i);
  }
  AddNode(name, slots);
}

void CoreTest::Queue(const std::string& name, const std::string& spec, const std::string& owner) {
  Do(Submit{FromText<v1::SubmitJobRequest>("spec { command: 'x' " + spec + "}"), name, owner});
}

void CoreTest::Cap(const std::string& owner, int max_slots) {
  const std::string name = absl::StrFormat("name: '%s' ", owner);
  if (cluster_.token(owner) != nullptr) Do(FromText<v1::RevokeTokenRequest>(name));
  Do(AddToken{FromText<v1::Token>(absl::StrCat(name, "role: ROLE_USER max_slots: ", max_slots)),
              owner});
}

std::string CoreTest::Message(const std::string& id) const {
  return ViewJob(cluster_, job(id)).message();
}

std::vector<int> CoreTest::Members(const std::string& id) const {
  return WorkersIn(job(id), v1::WORKER_STATE_MEMBER);
}

v1::ReportNodeRequest CoreTest::NodeReport(const std::string& name) const {
  v1::ReportNodeRequest report;
  *report.mutable_node() = cluster_.heartbeat(name)->node;
  report.set_incarnation(cluster_.node(name)->incarnation());
  return report;
}

void CoreTest::Report(const std::string& id, int worker, const std::string& status) {
  Do(FromText<v1::ReportWorkerRequest>(KeyText(id, worker) + "status {" + status + "}"));
}

void CoreTest::Exit(const std::string& id, int worker, const std::string& exit) {
  v1::ReportNodeRequest report = NodeReport(FindWorker(job(id), worker)->node());
  *report.add_processes() =
      FromText<v1::Process>(KeyText(id, worker) + "reaped: true exit {" + exit + "}");
  Do(report);
}

absl::Status CoreTest::Commit(const std::string& id, int worker, int64_t step,
                              const std::string& more) {
  const int64_t generation = job(id).generation().number();
  return Try(FromText<v1::CommitCheckpointRequest>(
      absl::StrFormat("%s checkpoint { uri: '/store/%s/%d-%d' step: %d } generation: %d %s",
                      KeyText(id, worker), id, generation, step, step, generation, more)));
}

void CoreTest::Obey(const JobRecord& job, const WorkerRecord& worker) {
  if (silent_.contains(absl::StrCat(job.id(), "/", worker.id())) || silent_.contains(worker.node()))
    return;
  if (worker.state() == v1::WORKER_STATE_STOPPING || worker.state() == v1::WORKER_STATE_DEPARTING) {
    Exit(job.id(), worker.id(), "");
    return;
  }
  if (worker.has_script()) return;
  Do(FromText<v1::JoinRequest>(
      KeyText(job.id(), worker.id()) +
      (joins_.contains(worker.node()) ? joins_[worker.node()] : "release: '0.3.0'") +
      " training { global_batch: 64 steps: 100 optimizer { kind: OPTIMIZER_KIND_ADAM } }"));
  if (FindWorker(this->job(job.id()), worker.id())->state() == v1::WORKER_STATE_STOPPING) return;
  if (joins_.contains(worker.node()) && joins_[worker.node()].starts_with("store_error")) {
    Exit(job.id(), worker.id(), "note { kind: EXIT_KIND_PERMANENT cause: 'the store check' }");
    return;
  }
  Report(job.id(), worker.id(),
         absl::StrCat("ready: true settled_generation: ", worker.generation()));
  const JobRecord& after = this->job(job.id());
  if (FindWorker(after, worker.id())->state() == v1::WORKER_STATE_MEMBER &&
      job.generation().hold() && job.generation().number() == after.generation().number()) {
    Must(Commit(job.id(), worker.id(), 10, "parked: true"));
  }
}

void CoreTest::Settle() {
  for (int round = 0, before = -1; std::exchange(before, changes_) != changes_; ++round) {
    ASSERT_LT(round, 100) << "the cluster never comes to rest";
    for (const auto& [name, node] : cluster_.nodes()) {
      if (!silent_.contains(name)) Do(NodeReport(name));
    }
    Do(Tick{});
    for (const auto& [serial, current] : cluster_.jobs()) {
      for (int id = 0; id < current->next_worker_id(); ++id) {
        const JobRecord copy = *current;
        if (const WorkerRecord* worker = FindWorker(copy, id)) Obey(copy, *worker);
      }
    }
  }
}

void CoreTest::Pass(absl::Duration duration) {
  for (const absl::Time end = now_ + duration; now_ < end;) {
    now_ += absl::Milliseconds(250);
    Settle();
  }
}

}  // namespace ballast
