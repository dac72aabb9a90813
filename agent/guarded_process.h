#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "ballast/v1/agent_service.pb.h"
#include "common/spawn.h"

namespace ballast {

// One worker, run under a ballast-guard. Destroying it kills the worker and waits for its end.
class GuardedProcess {
 public:
  struct Options {
    std::vector<std::string> command;
    Environment environment;
    std::string directory;
    // Optional. For a job that was submitted on another machine, from a folder that is not here.
    std::filesystem::path spare_directory;
    std::vector<std::string> slot_locks;
    std::filesystem::path log;
    std::filesystem::path exit_note;
    // Is masked in what is reported of its end.
    std::string secret;
    bool is_script = false;
    // Optional, and run as the preparations are. NOT_FOUND means that a retry on this node would
    // fail too.
    std::function<absl::Status()> check_store;
    // Run first, on the process's own thread. If one fails, that is how the worker exits.
    std::vector<std::function<absl::Status()>> preparations;
  };

  // Called from the process's own thread whenever it has started, exited or been reaped. A command
  // that cannot be started exits with a note that says why.
  using Observer = std::function<void(const v1::Process&)>;

  GuardedProcess(Options options, Observer observer);
  ~GuardedProcess() { Kill(); }

  // Sends SIGTERM, once. A script's goes to its whole group, and however it then exits, it has
  // left.
  void Terminate();
  void Kill() const;

 private:
  void Watch(absl::StatusOr<Descriptor> guards_end);
  void ReadMessages(v1::Process& process);
  void Exited(int wait_status, v1::Process& process) const;

  Options options_;
  Observer observer_;
  std::atomic<bool> terminated_ = false;
  Descriptor socket_;
  std::jthread watcher_;
};

}  // namespace ballast
