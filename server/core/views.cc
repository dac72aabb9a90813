#include "server/core/views.h"

#include <absl/strings/str_format.h>

#include "common/proto.h"
#include "common/range.h"
#include "common/text.h"
#include "server/core/generations.h"
#include "server/core/job.h"
#include "server/core/releases.h"
#include "server/core/rollbacks.h"
#include "server/core/scripts.h"
#include "spec/defaults.h"
#include "spec/retention.h"

namespace ballast {
namespace {

std::string Explain(const JobRecord& job) {
  const int members = job.generation().members_size();
  if (!IsActive(job)) return job.message();
  if (IsFinishing(job)) return "training has finished, and the rest of the program runs";
  if (job.target() != v1::JOB_STATE_RUNNING) {
    if (members == 0) return "freeing its slots";
    return job.target() == v1::JOB_STATE_FAILED ? "saving before it fails" : "saving to pause";
  }
  if (!job.wait_reason().empty()) return job.wait_reason();
  if (job.workers().empty()) return "waiting to be placed";
  if (IsPlainScript(job.spec())) {
    return members == 0 ? "stopping its processes" : "running on " + Count(members, "slot");
  }
  if (members == 0) return "starting its workers";
  if (job.generation().hold()) return "suspended until it has enough workers";
  if (job.has_own_recipe()) {
    return absl::StrCat("following its parent up to step ", job.parent().step());
  }
  return (IsSettled(job) ? "training on " : "grouping ") + Count(members, "worker");
}

v1::Worker ViewWorker(const Cluster& cluster, const JobRecord& job, const WorkerRecord& record) {
  v1::Worker worker;
  worker.set_id(record.id());
  worker.set_rank(RankOf(record));
  worker.set_node(record.node());
  worker.set_slot(record.slot());
  worker.set_pid(record.pid());
  worker.set_state(record.state());
  if (record.state() == v1::WORKER_STATE_MEMBER) {
    const auto& members = job.generation().members();
    const auto rank = std::ranges::find(members, record.id()) - members.begin();
    const Range range = SplitRange(job.generation().training().replicas(), members.size(), rank);
    worker.set_first_replica(static_cast<int>(range.begin));
    worker.set_replica_count(static_cast<int>(range.size()));
  }
  if (const WorkerHeartbeat* heartbeat = cluster.heartbeat(job.id(), record.id())) {
    worker.set_activity(heartbeat->status.activity());
    worker.set_memory_bytes(heartbeat->status.memory_bytes());
    worker.set_peak_memory_bytes(heartbeat->status.peak_memory_bytes());
  }
  return worker;
}

// The job's folder may have been reached by another path, so a URI is matched from its id on.
std::optional<std::string> InOwnFolder(const JobRecord& job, const std::string& uri) {
  const size_t at = uri.rfind("/" + job.id() + "/");
  if (at == std::string::npos) return std::nullopt;
  return job.checkpoint_folder() + uri.substr(at + 1 + job.id().size());
}

}  // namespace

v1::Job ViewJob(const Cluster& cluster, const JobRecord& job, const std::string& reader) {
  v1::Job view;
  view.set_id(job.id());
  view.set_name(job.spec().name());
  view.set_state(job.state());
  view.set_message(Explain(job) + DescribeWaitingRelease(job));
  if (IsActive(job)) *view.mutable_excluded_nodes() = job.excluded_nodes();
  view.set_owner(job.owner());
  view.set_running_seconds(job.running_seconds());
  *view.mutable_spec() = job.spec();
  if (reader != job.owner()) {
    for (auto& [name, value] : *view.mutable_spec()->mutable_env()) value = kHidden;
  }
  if (job.has_training()) *view.mutable_training() = job.training();
  view.set_directory(job.directory());
  for (const WorkerRecord& worker : job.workers()) {
    *view.add_workers() = ViewWorker(cluster, job, worker);
  }
  if (!job.checkpoints().empty()) *view.mutable_latest_checkpoint() = *job.checkpoints().rbegin();
  *view.mutable_checkpoint() = PolicyOf(job);
  if (const v1::Checkpoint* best = BestCheckpoint(view.checkpoint(), job.checkpoints())) {
    *view.mutable_best_checkpoint() = *best;
  }
  view.set_stepping(!job.generation().members().empty() && !job.generation().hold() &&
                    IsSettled(job));
  view.set_generation(job.generation().number());
  *view.mutable_same_bits_ended_by() = job.same_bits_ended_by();
  if (IsPlainScript(job.spec())) view.add_same_bits_ended_by("a plain script runs its own loop");
  view.set_same_bits(view.same_bits_ended_by().empty());
  *view.mutable_missed_checkpoints() = job.missed_checkpoints();
  if (job.has_parent()) *view.mutable_parent() = job.parent();
  view.set_platform(job.platform());
  *view.mutable_warnings() = job.warnings();
  view.set_warning_count(job.warning_count());
  *view.mutable_settings_steps() = job.settings_steps();
  if (job.has_failure()) *view.mutable_failure() = job.failure();
  *view.mutable_create_time() = job.create_time();
  *view.mutable_update_time() = job.update_time();
  return view;
}

void AddProgress(const v1::Standing& progress, v1::Job& job) {
  job.set_step(std::max(progress.step(), job.latest_checkpoint().step()));
  job.set_verified_step(progress.verified_step());
  job.set_total_steps(progress.total_steps());
  job.set_skipped_steps(progress.skipped_steps());
  job.set_last_skipped_step(progress.last_skipped_step());
  *job.mutable_metrics() = progress.metrics();
  if (job.stepping()) job.set_samples_per_second(progress.samples_per_second());
}

v1::NodeState StateOf(const NodeRecord& node) {
  const bool drained = node.drained() && node.node().state() == v1::NODE_STATE_READY;
  return drained ? v1::NODE_STATE_DRAINING : node.node().state();
}

v1::Node ViewNode(const Cluster& cluster, const NodeRecord& node) {
  const std::string& name = node.node().name();
  const NodeHeartbeat* heartbeat = cluster.heartbeat(name);
  v1::Node view = heartbeat != nullptr ? heartbeat->node : node.node();
  view.set_state(StateOf(node));
  view.set_stopped(node.node().stopped());
  MarkWithdrawnSlots(node, view);
  for (const std::string& id : cluster.JobsOn(name)) {
    for (const WorkerRecord& worker : cluster.job(id)->workers()) {
      for (v1::Slot& slot : *view.mutable_slots()) {
        if (worker.node() != name || worker.slot() != slot.id()) continue;
        slot.set_job_id(id);
        const WorkerHeartbeat* heartbeat_of_worker = cluster.heartbeat(id, worker.id());
        if (slot.device() == v1::DEVICE_CPU && heartbeat_of_worker != nullptr) {
          slot.set_memory_used_bytes(heartbeat_of_worker->status.memory_bytes());
        }
      }
    }
  }
  return view;
}

absl::StatusOr<v1::PollAssignmentsResponse> ViewAssignments(const Cluster& cluster,
                                                            const std::string& node,
                                                            int64_t incarnation) {
  const NodeRecord* known = cluster.node(node);
  if (known == nullptr || known->incarnation() != incarnation) {
    return absl::FailedPreconditionError("this agent has not reported its node yet");
  }
  v1::PollAssignmentsResponse response;
  for (const std::string& id : cluster.JobsOn(node)) {
    const JobRecord& job = *cluster.job(id);
    for (const WorkerRecord& worker : job.workers()) {
      if (worker.node() != node || !IsAssignable(worker)) continue;
      v1::Assignment& assignment = *response.add_assignments();
      assignment.mutable_key()->set_job_id(id);
      assignment.mutable_key()->set_worker(worker.id());
      assignment.set_slot(worker.slot());
      assignment.set_rank(RankOf(worker));
      *assignment.mutable_command() = job.spec().command();
      *assignment.mutable_env() = job.spec().env();
      assignment.set_directory(job.directory());
      assignment.set_workdir_digest(job.spec().workdir_digest());
      assignment.set_kill(worker.kill());
      if (!worker.has_script()) continue;
      *assignment.mutable_script() = worker.script();
      assignment.set_terminate(worker.state() == v1::WORKER_STATE_STOPPING);
    }
  }
  response.set_fingerprint(std::hash<std::string>()(CanonicalBytes(response)));
  return response;
}

v1::JoinResponse ViewSettings(const Cluster& cluster, const JobRecord& job, int worker) {
  v1::JoinResponse response;
  response.set_node(FindWorker(job, worker)->node());
  const auto oldest = std::ranges::find_if(job.workers(), [](const WorkerRecord& each) {
    return each.state() == v1::WORKER_STATE_MEMBER || IsStaying(each);
  });
  if (oldest != job.workers().end()) response.set_oldest_worker(oldest->id());
  if (job.has_store_probe()) *response.mutable_witness() = job.store_probe();
  *response.mutable_spec() = job.spec();
  response.mutable_spec()->clear_env();
  *response.mutable_spec()->mutable_training() = job.training();
  if (job.has_program_checkpoint()) *response.mutable_spec()->mutable_checkpoint() = PolicyOf(job);
  response.set_directory(job.directory());
  response.set_checkpoint_folder(job.checkpoint_folder());
  response.set_coordinator_patience_seconds(
      absl::ToDoubleSeconds(cluster.options().worker_patience));
  return response;
}

v1::CommitCheckpointResponse ViewKeptCheckpoints(const Cluster& cluster, const JobRecord& job) {
  v1::CommitCheckpointResponse response;
  for (const v1::Checkpoint& checkpoint : job.checkpoints()) {
    if (auto own = InOwnFolder(job, checkpoint.uri())) response.add_keep(*std::move(own));
  }
  for (std::string& uri : BorrowedCheckpoints(cluster, job)) response.add_keep(std::move(uri));
  return response;
}

std::vector<std::string> BorrowedCheckpoints(const Cluster& cluster, const JobRecord& job) {
  std::vector<std::string> uris;
  for (const auto& [borrower, uri] : cluster.borrowed_checkpoints()) {
    if (borrower == job.id()) continue;
    if (auto own = InOwnFolder(job, uri)) uris.push_back(*std::move(own));
  }
  return uris;
}

}  // namespace ballast
