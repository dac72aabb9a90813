#pragma once

#include <absl/synchronization/mutex.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "agent/agent.h"
#include "server/launch/port_forwarder.h"
#include "server/launch/run_directory.h"
#include "server/launch/slurm.h"

namespace ballast {

// This machine's part in a run: its name, its slots, a private folder and an agent. Drain may be
// called from any thread.
class RunNode {
 public:
  struct Options {
    std::optional<int> cpu_slots;
    std::string interface;
    std::optional<SlurmJob> slurm;
    std::function<void(const std::string&)> say;
    std::function<void(const v1::LogChunk&)> on_output;
  };

  // Changes the environment, so no other thread may be using that.
  static absl::StatusOr<std::unique_ptr<RunNode>> Start(const RunDirectory& directory,
                                                        const RunSecrets& secrets, Options options);
  ~RunNode();

  const std::string& name() const { return name_; }
  const std::string& address() const { return address_; }
  int slots() const { return slots_; }
  // On this machine's own disk, and deleted at the end.
  const std::filesystem::path& scratch() const { return scratch_; }

  PortForwarder& forwarder() { return *forwarder_; }
  const Connection& coordinator() const { return *connection_; }
  Agent& agent() { return *agent_; }

  void Drain();
  bool draining() const;

  // Takes another name if a node elsewhere has taken this one's. Fails if it was refused otherwise.
  absl::Status CheckAgent();

 private:
  explicit RunNode(Options options) : options_(std::move(options)) {}
  absl::Status TakeName(const RunDirectory& directory);
  absl::StatusOr<std::unique_ptr<Inventory>> DiscoverSlots();
  void StartAgent(std::unique_ptr<Inventory> inventory);

  const Options options_;
  std::string name_;
  std::string address_;
  int slots_ = 0;
  std::filesystem::path scratch_;
  Descriptor scratch_lock_;
  std::unique_ptr<PortForwarder> forwarder_;
  std::unique_ptr<Connection> connection_;

  // For Drain, while the agent is replaced.
  mutable absl::Mutex mutex_;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  std::unique_ptr<Agent> agent_;
};

}  // namespace ballast
