#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "ballast/v1/agent_service.pb.h"

namespace ballast {

// A job's id and a worker's.
using ProcessKey = std::pair<std::string, int>;

inline ProcessKey KeyOf(const v1::WorkerKey& key) { return {key.job_id(), key.worker()}; }

// The agent's decisions, free of processes and clocks: given what should run, what to start and
// kill.
class ProcessTable {
 public:
  struct Actions {
    std::vector<v1::Assignment> start;
    std::vector<ProcessKey> terminate;
    std::vector<ProcessKey> kill;
  };

  // Starts each worker at most once, and remembers it until it is reaped and no longer assigned.
  Actions Reconcile(const v1::PollAssignmentsResponse& wanted);

  // Takes news of a process. News of one that has been forgotten is dropped.
  void Update(const ProcessKey& key, const v1::Process& process);

  // What to report.
  std::vector<v1::Process> Processes() const;

  // Whether nothing is left running.
  bool idle() const;

 private:
  struct Entry {
    v1::Process process;
    bool assigned = true;
  };

  void Forget();

  std::map<ProcessKey, Entry> entries_;
};

}  // namespace ballast
