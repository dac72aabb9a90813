#pragma once

#include <absl/synchronization/mutex.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "agent/guarded_process.h"
#include "agent/inventory.h"
#include "agent/job_folders.h"
#include "agent/log_tail.h"
#include "agent/process_table.h"
#include "agent/script_launch.h"
#include "ballast/record/v1/record.pb.h"
#include "ballast/v1/agent_service.grpc.pb.h"
#include "common/rpc.h"

namespace ballast {

// Runs the workers that the coordinator assigns to this node. One thread polls for assignments and
// another reports, so neither delays the other. Workers run on while the coordinator is away.
class Agent {
 public:
  struct Options {
    // Its name, address and labels.
    v1::Node node;
    // For logs, code and slot locks.
    std::filesystem::path state;
    // The network interface for workers' collectives, or empty.
    std::string interface;
    // See JobFolders.
    absl::Duration keep = absl::InfiniteDuration();
    // Workers run in this process's folder, not in their job's.
    bool use_own_directory = false;
    // Optional. Is given the workers' output as it is sent.
    std::function<void(const v1::LogChunk&)> on_output;
  };

  Agent(Connection connection, std::unique_ptr<Inventory> inventory, Options options);

  // Stops, and tries once to send the final report. One that is not sent is left for the next agent
  // with this state folder.
  ~Agent();

  // Kills what still runs, and sends no more heartbeats.
  void Stop();

  // After Stop: tells the coordinator that the node has left, and how its workers ended. False if
  // that is worth another try.
  bool SendFinalReport();

  // For a node that is cut off, and has learnt in another way that it is counted as lost.
  void KillWorkers();

  // When the coordinator last answered. The infinite past if it never has.
  absl::Time last_contact() const;

  // Asks the workers to leave at a step boundary.
  void Drain();
  bool idle() const;

  // An error once the coordinator has refused this agent for good.
  absl::Status status() const;

 private:
  struct Child {
    std::unique_ptr<GuardedProcess> process;
    LogTail log;
    std::string slot;
    // For rank 0 of a plain script.
    ReservedPort port;
    bool leaves_store_probe = false;
    std::shared_ptr<void> folders;
    // Unset under a coordinator of 0.2.
    std::optional<int> rank;
  };

  void PollUntilStopped();
  void Start(v1::Assignment assignment) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReportUntilStopped();
  // Sends nothing if the coordinator knows it all and expects no heartbeat yet.
  absl::Status Report();
  // Sends new output, and holds back `reaped` for a worker with more to send.
  absl::Status SendLogs(v1::ReportNodeRequest& report);
  void DropFinishedChildren();
  void NoteFailure(const absl::Status& status);

  const Connection connection_;
  const std::unique_ptr<v1::AgentService::Stub> stub_;
  const std::unique_ptr<Inventory> inventory_;
  const Options options_;
  const int64_t incarnation_ = absl::ToUnixMicros(absl::Now());

  // For the thread that reports.
  std::string last_news_;
  absl::Time next_report_;
  int64_t deletions_through_ = 0;
  // The last agent's until it is sent, and after Stop this one's.
  std::optional<record::v1::FinalReport> final_report_;

  JobFolders folders_;

  mutable absl::Mutex mutex_;
  v1::Node node_ ABSL_GUARDED_BY(mutex_);
  ProcessTable process_table_ ABSL_GUARDED_BY(mutex_);
  std::map<ProcessKey, Child> children_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::map<ProcessKey, Child>::node_type> replaced_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<grpc::ClientContext> poll_ ABSL_GUARDED_BY(mutex_);
  bool has_news_ ABSL_GUARDED_BY(mutex_) = true;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time last_contact_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Status status_ ABSL_GUARDED_BY(mutex_);

  std::thread poller_;
  std::thread reporter_;
};

}  // namespace ballast
