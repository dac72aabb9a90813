#include "server/agent/agent.h"

#include <absl/log/log.h>
#include <unistd.h>

#include "common/proto.h"
#include "common/status.h"
#include "server/agent/launch.h"

namespace ballast {
namespace {

using Stub = v1::AgentService::Stub;

// For new output and failing GPUs.
constexpr absl::Duration kLookPeriod = absl::Milliseconds(500);
constexpr absl::Duration kRetryPeriod = absl::Milliseconds(100);

}  // namespace

Agent::Agent(Connection connection, v1::Node node, std::unique_ptr<Inventory> inventory,
             std::filesystem::path state, std::string interface)
    : connection_(std::move(connection)),
      stub_(v1::AgentService::NewStub(connection_.channel())),
      inventory_(std::move(inventory)),
      state_(std::move(state)),
      interface_(std::move(interface)),
      node_(std::move(node)) {
  node_.set_state(v1::NODE_STATE_READY);
  node_.set_agent_pid(getpid());
  poller_ = std::thread(&Agent::PollUntilStopped, this);
  reporter_ = std::thread(&Agent::ReportUntilStopped, this);
}

Agent::~Agent() {
  std::map<ProcessKey, Child> children;
  v1::ReportNodeRequest farewell;
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = has_news_ = true;
    if (poll_ != nullptr) poll_->TryCancel();
  }
  poller_.join();
  reporter_.join();
  // The workers' last lines and exits, if they have all ended.
  if (idle()) Report().IgnoreError();
  {
    const absl::MutexLock lock(mutex_);
    children.swap(children_);
    *farewell.mutable_node() = node_;
  }
  for (const auto& [key, child] : children) child.process->Kill();
  children.clear();
  farewell.set_incarnation(incarnation_);
  farewell.mutable_node()->set_state(v1::NODE_STATE_LOST);
  inventory_->Describe(*farewell.mutable_node());
  // If this is lost, the heartbeat timeout says the same.
  connection_.Call(*stub_, &Stub::ReportNode, farewell, absl::Seconds(2)).IgnoreError();
}

void Agent::Drain() {
  const absl::MutexLock lock(mutex_);
  node_.set_state(v1::NODE_STATE_DRAINING);
  has_news_ = true;
}

bool Agent::idle() const {
  const absl::MutexLock lock(mutex_);
  return roster_.idle();
}

absl::Status Agent::status() const {
  const absl::MutexLock lock(mutex_);
  return status_;
}

void Agent::PollUntilStopped() {
  v1::PollAssignmentsRequest request;
  request.set_incarnation(incarnation_);
  while (true) {
    const std::shared_ptr context = connection_.NewContext(kPollTime + kCallTimeout);
    {
      const absl::MutexLock lock(mutex_);
      if (stopping_) return;
      poll_ = context;
      request.set_node(node_.name());
    }
    v1::PollAssignmentsResponse response;
    const bool answered = stub_->PollAssignments(context.get(), request, &response).ok();
    const absl::MutexLock lock(mutex_);
    if (!answered) {
      mutex_.AwaitWithTimeout(absl::Condition(&stopping_), kRetryPeriod);
      continue;
    }
    request.set_known_fingerprint(response.fingerprint());
    const Roster::Actions actions = roster_.Reconcile(response);
    for (const ProcessKey& key : actions.kill) children_.at(key).process->Kill();
    for (const ProcessKey& key : actions.terminate) children_.at(key).process->Terminate();
    for (const v1::Assignment& assignment : actions.start) Start(assignment);
    has_news_ = true;
  }
}

void Agent::Start(v1::Assignment assignment) {
  const ProcessKey key = KeyOf(assignment.key());
  absl::StatusOr<ReservedPort> port = ReservedPort();
  if (assignment.has_script() && assignment.script().rank() == 0) {
    port = ReservePort();
    if (port.ok()) assignment.mutable_script()->set_master_port(port->number);
  }
  GuardedProcess::Options options =
      PlanLaunch(assignment, {connection_, *inventory_, state_, node_.address(), interface_});
  options.preparations.emplace_back([status = port.status()] { return status; });

  LOG(INFO) << "starting worker " << key.second << " of job " << key.first << " on "
            << assignment.slot();
  LogTail log(assignment.key(), options.log, options.secret);
  auto process =
      std::make_unique<GuardedProcess>(std::move(options), [this, key](const v1::Process& news) {
        const absl::MutexLock lock(mutex_);
        roster_.Update(key, news);
        has_news_ = true;
      });
  children_.emplace(key, Child{std::move(process), std::move(log), assignment.slot(),
                               std::move(port).value_or(ReservedPort())});
}

void Agent::ReportUntilStopped() {
  absl::Duration pause = kLookPeriod;
  while (true) {
    {
      const absl::MutexLock lock(mutex_);
      mutex_.AwaitWithTimeout(absl::Condition(&has_news_),
                              std::clamp(next_report_ - absl::Now(), kRetryPeriod, pause));
      if (stopping_) return;
      has_news_ = false;
    }
    const absl::Status status = Report();
    if (!status.ok()) NoteFailure(status);
    pause = status.ok() ? kLookPeriod : kRetryPeriod;
    DropFinishedChildren();
  }
}

absl::Status Agent::Report() {
  v1::ReportNodeRequest report;
  report.set_incarnation(incarnation_);
  {
    const absl::MutexLock lock(mutex_);
    *report.mutable_node() = node_;
    for (v1::Process& process : roster_.Processes()) *report.add_processes() = std::move(process);
  }
  inventory_->Describe(*report.mutable_node());
  std::map<int, std::vector<std::string>> gpus = inventory_->GpusByProcessGroup();
  for (v1::Process& process : *report.mutable_processes()) {
    const absl::MutexLock lock(mutex_);
    const auto child = children_.find(KeyOf(process.key()));
    if (child == children_.end()) continue;
    process.set_master_port(child->second.port.number);
    for (const std::string& gpu : gpus[process.pid()]) {
      if (gpu != child->second.slot) process.add_stray_gpus(gpu);
    }
  }
  RETURN_IF_ERROR(SendLogs(report));
  v1::ReportNodeRequest news = report;
  for (v1::Slot& slot : *news.mutable_node()->mutable_slots()) slot.clear_memory_used_bytes();
  const absl::Time now = absl::Now();
  std::string bytes = CanonicalBytes(news);
  if (bytes == last_news_ && now < next_report_) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto response, connection_.Call(*stub_, &Stub::ReportNode, report));
  last_news_ = std::move(bytes);
  next_report_ = now + std::max(absl::Seconds(response.period_seconds()), kLookPeriod);
  return absl::OkStatus();
}

absl::Status Agent::SendLogs(v1::ReportNodeRequest& report) {
  for (v1::Process& process : *report.mutable_processes()) {
    LogTail* log = nullptr;
    {
      // Only this thread removes children or touches their logs.
      const absl::MutexLock lock(mutex_);
      const auto child = children_.find(KeyOf(process.key()));
      if (child == children_.end()) continue;
      log = &child->second.log;
    }
    const std::optional<v1::LogChunk> chunk = log->Peek(process.reaped());
    if (!chunk) continue;
    v1::AppendLogsRequest request;
    *request.add_chunks() = *chunk;
    RETURN_IF_ERROR(connection_.Call(*stub_, &Stub::AppendLogs, request).status());
    log->Acknowledge(*chunk);
    if (!log->Peek(process.reaped())) continue;
    process.set_reaped(false);
    const absl::MutexLock lock(mutex_);
    has_news_ = true;
  }
  return absl::OkStatus();
}

void Agent::DropFinishedChildren() {
  std::map<ProcessKey, Child> finished;  // Destroyed after the lock, which their threads take.
  const absl::MutexLock lock(mutex_);
  finished.swap(children_);
  for (const v1::Process& process : roster_.Processes()) {
    children_.insert(finished.extract(KeyOf(process.key())));
  }
}

void Agent::NoteFailure(const absl::Status& status) {
  LOG_EVERY_N_SEC(WARNING, 30) << "cannot report to " << connection_.address() << ": "
                               << status.message();
  const absl::MutexLock lock(mutex_);
  if (absl::IsAborted(status) || absl::IsUnauthenticated(status) ||
      absl::IsPermissionDenied(status)) {
    status_ = status;
  }
  if (node_.state() != v1::NODE_STATE_DRAINING) return;
  // Nobody can arrange their leaving, so the workers must save for themselves.
  for (const auto& [key, child] : children_) child.process->Terminate();
}

}  // namespace ballast
