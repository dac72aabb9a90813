#include "server/core/cluster.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "common/text.h"
#include "common/uri.h"
#include "server/core/job.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

template <typename Map, typename Key>
const Map::mapped_type* Lookup(const Map& map, const Key& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

}  // namespace

void Cluster::Apply(const Change& change) {
  for (const auto& [id, job] : change.jobs) Put(job);
  for (const auto& [name, node] : change.nodes) nodes_[name] = node;
  for (const auto& [name, token] : change.tokens) {
    token_names_by_hash_.erase(std::exchange(tokens_[name], token).hash());
    token_names_by_hash_[token.hash()] = name;
  }
  for (const std::string& id : change.deleted_jobs) Delete(id);
  for (const std::string& name : change.forgotten_nodes) {
    nodes_.erase(name);
    node_heartbeats_.erase(name);
    by_node_.erase(name);
  }
  if (const auto& heartbeat = change.worker_heartbeat) {
    // It may have been heard just before its worker was dropped.
    const JobRecord* own = job(heartbeat->job_id);
    if (own != nullptr && FindWorker(*own, heartbeat->worker) != nullptr) {
      worker_heartbeats_[{heartbeat->job_id, heartbeat->worker}] = *heartbeat;
    }
  }
  if (const auto& heartbeat = change.node_heartbeat)
    node_heartbeats_[heartbeat->node.name()] = *heartbeat;
  tick_time_ = change.tick_time.value_or(tick_time_);
  listening_since_ = change.listening_since.value_or(listening_since_);
}

void Cluster::Put(const JobRecord& job) {
  JobRecord& stored = jobs_[job.id()];
  for (const WorkerRecord& worker : stored.workers()) {
    by_node_[worker.node()].erase(job.id());
    if (FindWorker(job, worker.id()) == nullptr) worker_heartbeats_.erase({job.id(), worker.id()});
  }
  if (stored.state() == v1::JOB_STATE_QUEUED) queues_.Remove(stored);
  if (!stored.id().empty()) --counts_[stored.state()];
  ++counts_[job.state()];
  stored = job;
  if (stored.owner().empty()) stored.set_owner(kAdminName);
  if (stored.has_training() && !stored.training().has_numerics()) {
    stored.mutable_training()->set_numerics(kFirstNumerics);
    stored.mutable_generation()->mutable_training()->set_numerics(kFirstNumerics);
  }

  for (const WorkerRecord& worker : job.workers()) by_node_[worker.node()].insert(job.id());
  by_serial_[job.serial()] = &stored;
  by_name_[job.spec().name()][job.serial()] = &stored;
  if (!job.request_id().empty()) by_request_[{stored.owner(), job.request_id()}] = &stored;
  active_.erase(job.serial());
  if (IsActive(job)) active_[job.serial()] = &stored;
  running_.erase(job.serial());
  if (job.state() == v1::JOB_STATE_RUNNING) running_[job.serial()] = &stored;
  if (job.state() == v1::JOB_STATE_QUEUED) queues_.Add(stored);
  borrowed_.erase(job.id());
  const v1::Training& training = job.has_training() ? job.training() : job.spec().training();
  if (!job.checkpoints().empty()) {
    const std::string& oldest = job.checkpoints(0).uri();
    if (!oldest.starts_with(job.checkpoint_folder() + "/")) borrowed_[job.id()] = oldest;
  } else if (training.has_init_from() && job.target() != v1::JOB_STATE_CANCELLED) {
    borrowed_[job.id()] = ResolveUri(training.init_from().path(), job.directory());
  }
  next_ticket_ = std::max(next_ticket_, job.ticket() + 1);
}

void Cluster::Delete(const std::string& id) {
  const JobRecord& job = jobs_.at(id);
  --counts_[job.state()];
  by_serial_.erase(job.serial());
  by_request_.erase({job.owner(), job.request_id()});
  borrowed_.erase(id);
  const auto named = by_name_.find(job.spec().name());
  named->second.erase(job.serial());
  if (named->second.empty()) by_name_.erase(named);
  jobs_.erase(id);
}

const JobRecord* Cluster::job(const std::string& id) const { return Lookup(jobs_, id); }

const JobRecord* Cluster::JobOfRequest(const std::string& owner,
                                       const std::string& request_id) const {
  const JobRecord* const* found = Lookup(by_request_, std::pair(owner, request_id));
  return found == nullptr ? nullptr : *found;
}

int64_t Cluster::CountJobs(v1::JobState state) const {
  const int64_t* count = Lookup(counts_, state);
  return count == nullptr ? 0 : *count;
}

const NodeRecord* Cluster::node(const std::string& name) const { return Lookup(nodes_, name); }

const TokenRecord* Cluster::token(const std::string& name) const { return Lookup(tokens_, name); }

const TokenRecord* Cluster::TokenOfHash(const std::string& hash) const {
  const std::string* name = Lookup(token_names_by_hash_, hash);
  return name == nullptr ? nullptr : token(*name);
}

const WorkerHeartbeat* Cluster::heartbeat(const std::string& job_id, int worker) const {
  return Lookup(worker_heartbeats_, std::pair(job_id, worker));
}

const NodeHeartbeat* Cluster::heartbeat(const std::string& node) const {
  return Lookup(node_heartbeats_, node);
}

const std::set<std::string>& Cluster::JobsOn(const std::string& node) const {
  static const std::set<std::string> kNone;
  const std::set<std::string>* found = Lookup(by_node_, node);
  return found == nullptr ? kNone : *found;
}

absl::StatusOr<const JobRecord*> Cluster::FindJob(const std::string& reference,
                                                  const std::string& owner) const {
  if (const JobRecord* by_id = job(reference)) return by_id;
  const auto* named = Lookup(by_name_, reference);
  if (named == nullptr) {
    return absl::NotFoundError(absl::StrFormat(
        "no job has the id or name \"%s\". See `ballast list`", reference.substr(0, 128)));
  }
  const bool has_own = std::ranges::any_of(
      *named, [&](const auto& entry) { return entry.second->owner() == owner; });
  const JobRecord* newest = nullptr;
  std::vector<std::string> active;
  for (const auto& [serial, candidate] : *named) {
    if (has_own && candidate->owner() != owner) continue;
    newest = candidate;
    if (IsActive(*candidate)) active.push_back(candidate->id());
  }
  if (active.empty()) return newest;
  if (active.size() == 1) return job(active[0]);
  const std::string count = Count(std::ssize(active), "unfinished job");
  active.resize(std::min<size_t>(active.size(), 10));
  return absl::FailedPreconditionError(absl::StrFormat("%s are named \"%s\". Give an id: %s", count,
                                                       reference, absl::StrJoin(active, ", ")));
}

}  // namespace ballast
