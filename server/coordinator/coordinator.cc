#include "server/coordinator/coordinator.h"

#include <absl/log/log.h>

#include "common/status.h"

namespace ballast {
namespace {

constexpr absl::Duration kTickPeriod = absl::Milliseconds(250);

// The nodes whose assignments the change may alter.
std::set<std::string> NodesTouched(const Cluster& before, const Change& change) {
  std::set<std::string> nodes;
  for (const auto& [name, node] : change.nodes) nodes.insert(name);
  for (const auto& [id, job] : change.jobs) {
    for (const WorkerRecord& worker : job.workers()) nodes.insert(worker.node());
    if (const JobRecord* old = before.job(id)) {
      for (const WorkerRecord& worker : old->workers()) nodes.insert(worker.node());
    }
  }
  return nodes;
}

}  // namespace

Coordinator::Coordinator(std::unique_ptr<Database> database, const CoordinatorOptions& options)
    : replicator_(options.replicator),
      database_(std::move(database)),
      journal_(*database_),
      telemetry_(*database_),
      logs_(*database_, options.max_log_bytes),
      event_files_(options.tensorboard),
      cluster_(options.cluster),
      maintenance_(*this, options.database.parent_path(), options.keep) {}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(const CoordinatorOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Database> opened, Database::Open(options.database));
  std::unique_ptr<Coordinator> self(new Coordinator(std::move(opened), options));
  RETURN_IF_ERROR(self->Load());
  RETURN_IF_ERROR(self->maintenance_.Start());
  RETURN_IF_ERROR(self->Process(Restart{}).status());
  self->ticker_ = std::jthread(&Coordinator::TickUntilStopped, self.get());
  return self;
}

absl::Status Coordinator::Load() {
  ASSIGN_OR_RETURN(const Change saved,
                   replicator_ != nullptr ? replicator_->Load() : journal_.Load());
  if (replicator_ != nullptr) {
    for (const auto& [id, job] : saved.jobs) {
      v1::ReportWorkerRequest report;
      report.mutable_key()->set_job_id(id);
      *report.mutable_standing() = replicator_->LoadProgress();
      RETURN_IF_ERROR(telemetry_.Record(report).status());
    }
  }
  const absl::MutexLock lock(cluster_mutex_);
  cluster_.Apply(saved);
  return absl::OkStatus();
}

Coordinator::~Coordinator() {
  const absl::MutexLock lock(tick_mutex_);
  stopping_ = true;
  tick_wanted_ = true;
}

absl::Status Coordinator::ProcessHeartbeat(const ClusterEvent& report) {
  ASSIGN_OR_RETURN(Change change, Read([&](const Cluster& cluster) {
                     return Decide(cluster, report, absl::Now());
                   }));
  if (change.durable()) return Process(report).status();
  const absl::MutexLock lock(heartbeats_mutex_);
  heartbeats_.push_back(std::move(change));
  return absl::OkStatus();
}

void Coordinator::ApplyHeartbeats() {
  std::vector<Change> heartbeats;
  {
    const absl::MutexLock lock(heartbeats_mutex_);
    heartbeats.swap(heartbeats_);
  }
  const absl::MutexLock lock(cluster_mutex_);
  for (const Change& heartbeat : heartbeats) cluster_.Apply(heartbeat);
}

absl::StatusOr<Change> Coordinator::Process(const ClusterEvent& event) {
  const absl::MutexLock commit(commit_mutex_);
  ApplyHeartbeats();
  const absl::Time now = absl::Now();
  ASSIGN_OR_RETURN(Change change,
                   Read([&](const Cluster& cluster) { return Decide(cluster, event, now); }));
  if (std::holds_alternative<Tick>(event)) NotePass(now);
  RETURN_IF_ERROR(journal_.Commit(change));
  if (replicator_ != nullptr && change.durable()) RETURN_IF_ERROR(replicator_->Commit(change));
  std::set<std::string> nodes;
  {
    const absl::MutexLock lock(cluster_mutex_);
    nodes = NodesTouched(cluster_, change);
    cluster_.Apply(change);
  }
  for (const std::string& node : nodes) node_watchers_.Wake(node);
  for (const auto& [id, job] : change.jobs) {
    job_watchers_.Wake(id);
    progress_watchers_.Wake(id);
  }
  for (const auto& [id, each] : change.events) LOG(INFO) << "job " << id << ": " << each.message();
  if (change.durable()) {
    const absl::MutexLock lock(tick_mutex_);
    tick_wanted_ = true;
  }
  return change;
}

absl::Status Coordinator::ReadJob(
    const std::string& id, absl::FunctionRef<void(const Cluster&, const JobRecord&)> reader) const {
  return Read([&](const Cluster& cluster) {
    const JobRecord* job = cluster.job(id);
    if (job == nullptr) return absl::NotFoundError("job " + id + " has been deleted");
    reader(cluster, *job);
    return absl::OkStatus();
  });
}

void Coordinator::NotePass(absl::Time start) {
  const absl::MutexLock lock(tick_mutex_);
  auto& recent = pass_times_.recent;
  pass_times_.sum += recent.emplace_back(start, absl::Now() - start).second;
  ++pass_times_.count;
  while (recent.front().first < start - absl::Minutes(1)) recent.pop_front();
}

Coordinator::PassTimes Coordinator::pass_times() const {
  const absl::MutexLock lock(tick_mutex_);
  return pass_times_;
}

void Coordinator::CloseWatchers() {
  job_watchers_.Close();
  node_watchers_.Close();
  progress_watchers_.Close();
}

void Coordinator::TickUntilStopped() {
  while (true) {
    {
      const absl::MutexLock lock(tick_mutex_);
      tick_mutex_.AwaitWithTimeout(absl::Condition(&tick_wanted_), kTickPeriod);
      if (stopping_) return;
      tick_wanted_ = false;
    }
    const absl::Time start = absl::Now();
    const absl::Status status = Process(Tick{}).status();
    LOG_IF_EVERY_N_SEC(ERROR, !status.ok(), 10) << "cannot schedule: " << status.message();
    // However long the queue, ticks leave most of the time to requests.
    absl::SleepFor(std::min(kTickPeriod, 3 * (absl::Now() - start)));
  }
}

}  // namespace ballast
