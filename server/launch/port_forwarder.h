#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <atomic>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "common/files.h"

namespace ballast {

// Passes the connections to a loopback port on to wherever the coordinator is now. So a node's
// agent and workers keep one address through a takeover. TLS is theirs, from end to end.
// Thread-safe.
class PortForwarder {
 public:
  static absl::StatusOr<std::unique_ptr<PortForwarder>> Start();
  ~PortForwarder();

  const std::string& address() const { return address_; }

  // IP:PORT, or "" for nowhere. A change closes the open connections.
  void SetTarget(const std::string& target);

 private:
  struct Tunnel {
    Descriptor caller;
    Descriptor coordinator;
    std::atomic<bool> done = false;
    std::jthread thread;
  };

  PortForwarder() = default;
  void AcceptUntilStopped();
  void Forward(Descriptor caller) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Descriptor listener_;
  std::string address_;
  absl::Mutex mutex_;
  std::string target_ ABSL_GUARDED_BY(mutex_);
  std::list<Tunnel> tunnels_ ABSL_GUARDED_BY(mutex_);
  std::jthread acceptor_;
};

}  // namespace ballast
