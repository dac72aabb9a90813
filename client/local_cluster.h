#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "ballast/v1/node.pb.h"
#include "common/files.h"
#include "common/rpc.h"

namespace ballast {

// A coordinator and an agent on this machine, with their files under $BALLAST_HOME or ~/.ballast.
class LocalCluster {
 public:
  LocalCluster();

  Connection Connect() const;

  // Starts whichever of the two is not running, and returns once both are ready. Without a count,
  // the agent gets the one that it was last given.
  absl::StatusOr<v1::LocalClusterInfo> Up(std::optional<int> cpu_slots) const;

  // Running jobs save first, and go on at the next Up. Returns whether anything was running.
  absl::StatusOr<bool> Down() const;

  // Uses the cluster for the length of one command. If none is running, starts one with at least
  // `cpu_slots`, which stops when the last borrower gives it back.
  absl::StatusOr<Descriptor> Borrow(int cpu_slots) const;
  // The same for a command that only reads. If the cluster has jobs and is down, starts only its
  // coordinator, so that no job runs. Returns nothing if there is nothing to give back.
  absl::StatusOr<std::optional<Descriptor>> BorrowToRead() const;
  absl::Status GiveBack(Descriptor loan) const;

 private:
  std::string Address() const;
  absl::StatusOr<Descriptor> LockHome() const;
  absl::StatusOr<v1::LocalClusterInfo> Start(std::optional<int> cpu_slots,
                                             bool with_agent = true) const;
  // Whether no agent runs, and no coordinator but one that BorrowToRead has started.
  bool IsDown() const;
  absl::StatusOr<bool> Stop() const;

  // `daemon` is "server" or "agent". Each holds a lock on its pid file for as long as it lives.
  std::optional<int> RunningPid(const std::string& daemon) const;
  absl::Status Launch(const std::string& daemon, std::vector<std::string> flags) const;
  absl::Status StartFailure(const std::string& daemon) const;

  std::filesystem::path home_;
};

}  // namespace ballast
