#include "agent/agent.h"

#include <absl/log/log.h>
#include <unistd.h>

#include "agent/launch.h"
#include "common/proto.h"
#include "common/status.h"

namespace ballast {
namespace {

using Stub = v1::AgentService::Stub;

// For new output and failing GPUs.
constexpr absl::Duration kLookPeriod = absl::Milliseconds(500);
constexpr absl::Duration kRetryPeriod = absl::Milliseconds(100);

constexpr char kFinalReportFile[] = "final-report";
constexpr absl::Duration kFinalReportTimeout = absl::Seconds(2);
// Of the workers' unsent output.
constexpr size_t kMostFinalBytes = 4 << 20;

std::optional<record::v1::FinalReport> ReadFinalReport(const std::filesystem::path& state) {
  const absl::StatusOr<std::string> bytes = ReadFile(state / kFinalReportFile, kMaxMessageBytes);
  record::v1::FinalReport report;
  return bytes.ok() && report.ParseFromString(*bytes) ? std::optional(report) : std::nullopt;
}

}  // namespace

Agent::Agent(Connection connection, std::unique_ptr<Inventory> inventory, Options options)
    : connection_(std::move(connection)),
      stub_(v1::AgentService::NewStub(connection_.channel())),
      inventory_(std::move(inventory)),
      options_(std::move(options)),
      final_report_(ReadFinalReport(options_.state)),
      folders_(options_.state, options_.keep),
      node_(options_.node) {
  node_.set_state(v1::NODE_STATE_READY);
  node_.set_agent_pid(getpid());
  poller_ = std::thread(&Agent::PollUntilStopped, this);
  reporter_ = std::thread(&Agent::ReportUntilStopped, this);
}

Agent::~Agent() {
  Stop();
  SendFinalReport();
}

void Agent::Stop() {
  if (!poller_.joinable()) return;
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = has_news_ = true;
    if (poll_ != nullptr) poll_->TryCancel();
  }
  poller_.join();
  reporter_.join();

  std::map<ProcessKey, Child> children;
  record::v1::FinalReport last;
  v1::ReportNodeRequest& report = *last.mutable_report();
  {
    const absl::MutexLock lock(mutex_);
    children.swap(children_);
    *report.mutable_node() = node_;
    // Those that are killed below must not count as the job's failures.
    for (v1::Process& process : process_table_.Processes())
      *report.add_processes() = std::move(process);
  }
  for (const auto& [key, child] : children) child.process->Kill();
  for (auto& [key, child] : children) {
    child.process.reset();
    while (last.logs().ByteSizeLong() < kMostFinalBytes) {
      std::optional<v1::LogChunk> chunk = child.log.Peek(/*complete=*/true, child.rank.has_value());
      if (!chunk) break;
      if (child.rank) chunk->set_rank(*child.rank);
      *last.mutable_logs()->add_chunks() = *chunk;
      child.log.Acknowledge(*chunk);
      if (options_.on_output) options_.on_output(*chunk);
    }
  }
  if (last_contact() == absl::InfinitePast()) return;
  report.set_incarnation(incarnation_);
  report.mutable_node()->set_state(v1::NODE_STATE_LOST);
  inventory_->Describe(*report.mutable_node());
  final_report_ = std::move(last);
  // If it is lost, the heartbeat timeout ends the node.
  WriteFileAtomically(options_.state / kFinalReportFile, final_report_->SerializeAsString(), 0600)
      .IgnoreError();
}

bool Agent::SendFinalReport() {
  if (!final_report_) return true;
  const auto send = [&](auto method, const auto& request) {
    return !IsTransient(connection_.Call(*stub_, method, request, kFinalReportTimeout).status());
  };
  // One at a time, so that a slow link gets there too.
  for (auto& chunks = *final_report_->mutable_logs()->mutable_chunks(); !chunks.empty();
       chunks.erase(chunks.begin())) {
    v1::AppendLogsRequest request;
    *request.add_chunks() = chunks[0];
    if (!send(&Stub::AppendLogs, request)) return false;
  }
  if (!send(&Stub::ReportNode, final_report_->report())) return false;
  final_report_.reset();
  unlink((options_.state / kFinalReportFile).c_str());
  return true;
}

void Agent::KillWorkers() {
  const absl::MutexLock lock(mutex_);
  for (const auto& [key, child] : children_) child.process->Kill();
}

absl::Time Agent::last_contact() const {
  const absl::MutexLock lock(mutex_);
  return last_contact_;
}

void Agent::Drain() {
  const absl::MutexLock lock(mutex_);
  node_.set_state(v1::NODE_STATE_DRAINING);
  has_news_ = true;
}

bool Agent::idle() const {
  const absl::MutexLock lock(mutex_);
  return process_table_.idle();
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
    const ProcessTable::Actions actions = process_table_.Reconcile(response);
    for (const ProcessKey& key : actions.kill) children_.at(key).process->Kill();
    for (const ProcessKey& key : actions.terminate) children_.at(key).process->Terminate();
    for (const v1::Assignment& assignment : actions.start) Start(assignment);
    for (const v1::Assignment& assignment : response.assignments()) {
      const auto child = children_.find(KeyOf(assignment.key()));
      if (child != children_.end() && assignment.has_rank()) child->second.rank = assignment.rank();
    }
    has_news_ = true;
  }
}

void Agent::Start(v1::Assignment assignment) {
  if (options_.use_own_directory) assignment.clear_directory();
  const ProcessKey key = KeyOf(assignment.key());
  // A coordinator that was restored from a backup can assign a worker that has just ended.
  if (children_.contains(key)) replaced_.push_back(children_.extract(key));
  absl::StatusOr<ReservedPort> port = ReservedPort();
  if (assignment.has_script() && assignment.script().rank() == 0) {
    port = ReservePort();
    if (port.ok()) assignment.mutable_script()->set_master_port(port->number);
  }
  GuardedProcess::Options options =
      PlanLaunch(assignment, {connection_, *inventory_, options_.state, node_.name(),
                              node_.address(), options_.interface});
  const bool leaves_probe = LeavesStoreProbe(assignment.script(), options.environment);
  std::shared_ptr<void> folders = folders_.Use(key.first);
  options.preparations.emplace_back([status = port.status()] { return status; });

  LOG(INFO) << "starting worker " << key.second << " of job " << key.first << " on "
            << assignment.slot();
  LogTail log(assignment.key(), options.log, options.secret);
  auto process =
      std::make_unique<GuardedProcess>(std::move(options), [this, key](const v1::Process& news) {
        const absl::MutexLock lock(mutex_);
        process_table_.Update(key, news);
        has_news_ = true;
      });
  children_.emplace(
      key, Child{std::move(process), std::move(log), assignment.slot(),
                 std::move(port).value_or(ReservedPort()), leaves_probe, std::move(folders)});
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
  // First, or the coordinator would take the last agent's workers for lost.
  if (!SendFinalReport()) return absl::UnavailableError("the coordinator does not answer");
  v1::ReportNodeRequest report;
  report.set_incarnation(incarnation_);
  {
    const absl::MutexLock lock(mutex_);
    *report.mutable_node() = node_;
    for (v1::Process& process : process_table_.Processes())
      *report.add_processes() = std::move(process);
  }
  inventory_->Describe(*report.mutable_node());
  std::map<int, std::vector<std::string>> gpus = inventory_->GpusByProcessGroup();
  for (v1::Process& process : *report.mutable_processes()) {
    const absl::MutexLock lock(mutex_);
    const auto child = children_.find(KeyOf(process.key()));
    if (child == children_.end()) continue;
    process.set_master_port(child->second.port.number);
    process.set_left_store_probe(child->second.leaves_store_probe);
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
  report.set_deletions_after(deletions_through_);
  ASSIGN_OR_RETURN(const auto response, connection_.Call(*stub_, &Stub::ReportNode, report));
  for (const std::string& job : response.deleted_jobs()) folders_.Delete(job);
  deletions_through_ = response.deletions_through();
  last_news_ = std::move(bytes);
  next_report_ = now + std::max(absl::Seconds(response.period_seconds()), kLookPeriod);
  const absl::MutexLock lock(mutex_);
  last_contact_ = absl::Now();
  return absl::OkStatus();
}

absl::Status Agent::SendLogs(v1::ReportNodeRequest& report) {
  for (v1::Process& process : *report.mutable_processes()) {
    LogTail* log = nullptr;
    std::optional<int> rank;
    {
      // Only this thread removes children or touches their logs.
      const absl::MutexLock lock(mutex_);
      const auto child = children_.find(KeyOf(process.key()));
      if (child == children_.end()) continue;
      log = &child->second.log;
      rank = child->second.rank;
    }
    // A coordinator of 0.2 gives no rank, and cannot replace a line.
    std::optional<v1::LogChunk> chunk = log->Peek(process.reaped(), rank.has_value());
    if (!chunk) continue;
    if (rank) chunk->set_rank(*rank);
    v1::AppendLogsRequest request;
    *request.add_chunks() = *chunk;
    RETURN_IF_ERROR(connection_.Call(*stub_, &Stub::AppendLogs, request).status());
    log->Acknowledge(*chunk);
    if (options_.on_output) options_.on_output(*chunk);
    if (!log->Peek(process.reaped(), rank.has_value())) continue;
    process.set_reaped(false);
    const absl::MutexLock lock(mutex_);
    has_news_ = true;
  }
  return absl::OkStatus();
}

void Agent::DropFinishedChildren() {
  std::map<ProcessKey, Child> finished;  // Destroyed after the lock, which their threads take.
  decltype(replaced_) replaced;
  const absl::MutexLock lock(mutex_);
  replaced.swap(replaced_);
  finished.swap(children_);
  for (const v1::Process& process : process_table_.Processes()) {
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
