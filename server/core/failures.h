// What a job pays for each kind of loss.
#pragma once

#include <cstdint>
#include <string>

#include "server/core/draft.h"

namespace ballast {

enum class Blame : uint8_t {
  kNobody,     // Its agent was asked to stop, and it left. That is no loss.
  kCluster,    // A lost node, a silent worker or a request to stop. Costs no restart.
  kCrash,      // The process died or hung. The survivors go on at once.
  kError,      // The job's code reported an error. The survivors save, and retry after a pause.
  kPermanent,  // A retry would fail in the same way.
};

// For a worker that never called the worker library, and may not be meant to.
inline constexpr char kLaunchHint[] =
    ". If it is a plain script, which does not use Ballast's API, set `launch: torchrun`";

// Takes a worker out of its job and has it killed. `failure.cause` completes "rank 2 on node-b".
void LoseWorker(JobRecord& job, WorkerRecord& worker, Blame blame, v1::Failure failure,
                Draft& draft);
void LoseWorker(JobRecord& job, WorkerRecord& worker, Blame blame, const std::string& cause,
                Draft& draft);

// Marks the node lost, and forgets its workers: their agent can no longer report their end. `cause`
// is as above.
void LoseNode(const NodeRecord& node, const std::string& cause, Draft& draft);

// Has the same members redo the step in a new generation, as one of the job's own failures.
void FailGeneration(JobRecord& job, const std::string& cause, Draft& draft);

// A step does not fit: adapts the training, waits for more workers or fails, as the spec allows.
void RunOutOfMemory(JobRecord& job, const std::string& cause, Draft& draft);

// The same, where sharding would help: turns it on, unless the spec has made that choice.
void ShardOrRunOutOfMemory(JobRecord& job, const std::string& cause, Draft& draft);

}  // namespace ballast
