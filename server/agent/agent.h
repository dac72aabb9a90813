#pragma once

#include <absl/synchronization/mutex.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "ballast/v1/agent_service.grpc.pb.h"
#include "common/rpc.h"
#include "server/agent/guarded_process.h"
#include "server/agent/inventory.h"
#include "server/agent/log_tail.h"
#include "server/agent/roster.h"
#include "server/agent/script_launch.h"

namespace ballast {

// Runs the workers that the coordinator assigns to this node. One thread polls for assignments and
// another reports, so neither delays the other. Workers run on while the coordinator is away.
class Agent {
 public:
  // `node` has the name, address and labels. Logs and slot locks are kept under `state`.
  // `interface` is the network interface for workers' collectives, or empty.
  Agent(Connection connection, v1::Node node, std::unique_ptr<Inventory> inventory,
        std::filesystem::path state, std::string interface);

  // Kills what still runs, and tells the coordinator that the node is gone.
  ~Agent();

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
  const std::filesystem::path state_;
  const std::string interface_;
  const int64_t incarnation_ = absl::ToUnixMicros(absl::Now());

  // For the thread that reports.
  std::string last_news_;
  absl::Time next_report_;

  mutable absl::Mutex mutex_;
  v1::Node node_ ABSL_GUARDED_BY(mutex_);
  Roster roster_ ABSL_GUARDED_BY(mutex_);
  std::map<ProcessKey, Child> children_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<grpc::ClientContext> poll_ ABSL_GUARDED_BY(mutex_);
  bool has_news_ ABSL_GUARDED_BY(mutex_) = true;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);

  std::thread poller_;
  std::thread reporter_;
};

}  // namespace ballast
