// The coordinator's state. Nothing in server/core reaches a clock, a socket or a database.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "ballast/record/v1/record.pb.h"
#include "server/core/queues.h"

namespace ballast {

using record::v1::JobRecord;
using record::v1::NodeRecord;
using record::v1::TokenRecord;
using record::v1::WorkerRecord;

// The name of the token that the coordinator is started with.
inline constexpr char kAdminName[] = "admin";

struct ClusterOptions {
  // Jobs keep their checkpoints under this folder unless they name another.
  std::string store;
  absl::Duration heartbeat_timeout = absl::Seconds(10);
  absl::Duration worker_patience = absl::Minutes(10);
  // Queued and running ones.
  int max_jobs = 100'000;
};

// The latest heartbeats. They are not durable: a restarted coordinator hears them again.
struct WorkerHeartbeat {
  std::string job_id;
  int worker = 0;
  absl::Time time;
  v1::WorkerStatus status;
};

struct NodeHeartbeat {
  absl::Time time;
  v1::Node node;
};

struct JobEvent {
  std::string job_id;
  v1::Event event;
};

// What one event does to the cluster.
struct Change {
  // Records to replace, and events that give the reasons.
  std::map<std::string, JobRecord> jobs;
  std::map<std::string, NodeRecord> nodes;
  std::map<std::string, TokenRecord> tokens;
  std::vector<JobEvent> events;
  // Records to drop.
  std::vector<std::string> deleted_jobs;
  std::vector<std::string> forgotten_nodes;

  std::optional<WorkerHeartbeat> worker_heartbeat;
  std::optional<NodeHeartbeat> node_heartbeat;
  std::optional<absl::Time> tick_time;
  std::optional<absl::Time> listening_since;

  // For the caller: the job that a request was about, and the choices made on the user's behalf.
  std::string subject;
  std::vector<std::string> notes;

  bool durable() const {
    return !jobs.empty() || !nodes.empty() || !tokens.empty() || !events.empty() ||
           !deleted_jobs.empty() || !forgotten_nodes.empty();
  }
};

class Cluster {
 public:
  explicit Cluster(ClusterOptions options) : options_(std::move(options)) {}

  void Apply(const Change& change);

  const ClusterOptions& options() const { return options_; }

  // These give null for what is not there.
  const JobRecord* job(const std::string& id) const;
  const JobRecord* JobOfRequest(const std::string& owner, const std::string& request_id) const;
  const NodeRecord* node(const std::string& name) const;
  const TokenRecord* token(const std::string& name) const;
  const TokenRecord* TokenOfHash(const std::string& hash) const;
  const WorkerHeartbeat* heartbeat(const std::string& job_id, int worker) const;
  const NodeHeartbeat* heartbeat(const std::string& node) const;

  // Takes an id or a name. Of the jobs with a name, those of `owner` hide the others.
  absl::StatusOr<const JobRecord*> FindJob(const std::string& reference,
                                           const std::string& owner = kAdminName) const;

  // By order of submission.
  const std::map<int64_t, const JobRecord*>& jobs() const { return by_serial_; }
  // The queued and running jobs, by order of submission.
  const std::map<int64_t, const JobRecord*>& active_jobs() const { return active_; }
  // The same jobs, as those that hold slots and those that do not.
  const std::map<int64_t, const JobRecord*>& running_jobs() const { return running_; }
  const Queues& queues() const { return queues_; }
  int64_t CountJobs(v1::JobState state) const;
  const std::map<std::string, NodeRecord>& nodes() const { return nodes_; }
  const std::map<std::string, TokenRecord>& tokens() const { return tokens_; }
  const std::set<std::string>& JobsOn(const std::string& node) const;
  // By job id, the checkpoints that jobs were started from and may still need.
  const std::map<std::string, std::string>& borrowed_checkpoints() const { return borrowed_; }

  int64_t next_ticket() const { return next_ticket_; }
  absl::Time tick_time() const { return tick_time_; }
  // Silence before this time is not held against anyone.
  absl::Time listening_since() const { return listening_since_; }

 private:
  void Put(const JobRecord& job);
  void Delete(const std::string& id);

  ClusterOptions options_;
  std::map<std::string, JobRecord> jobs_;
  std::map<std::string, NodeRecord> nodes_;
  std::map<std::string, TokenRecord> tokens_;

  std::map<int64_t, const JobRecord*> by_serial_;
  std::map<int64_t, const JobRecord*> active_;
  std::map<int64_t, const JobRecord*> running_;
  Queues queues_;
  std::map<std::pair<std::string, std::string>, const JobRecord*> by_request_;
  std::map<std::string, std::string> token_names_by_hash_;
  std::map<std::string, std::map<int64_t, const JobRecord*>> by_name_;
  std::map<std::string, std::set<std::string>> by_node_;
  std::map<std::string, std::string> borrowed_;
  std::map<v1::JobState, int64_t> counts_;
  int64_t next_ticket_ = 1;

  std::map<std::pair<std::string, int>, WorkerHeartbeat> worker_heartbeats_;
  std::map<std::string, NodeHeartbeat> node_heartbeats_;
  absl::Time tick_time_ = absl::InfinitePast();
  absl::Time listening_since_ = absl::InfinitePast();
};

}  // namespace ballast
