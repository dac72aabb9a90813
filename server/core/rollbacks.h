// Taking a job back to an earlier step, because its workers have found that it must not go on.
#pragma once

#include <cstdint>
#include <string>

#include "server/core/draft.h"

namespace ballast {

// Stops the workers and forgets the checkpoints that are in doubt, so that new workers restore an
// older one. It fails the job instead if going back has not helped before.
void RollBack(JobRecord& job, const v1::Rollback& rollback, const std::string& cause, Draft& draft);

// Before the checkpoint is added.
void NoteSaveForRollbacks(JobRecord& job, const v1::CommitCheckpointRequest& request);

// The earliest step that a rollback could still ask for.
int64_t EarliestRollbackStep(const JobRecord& job);

// Gives the node's slots the faults that audits have found, unless they have one of their own.
void MarkWithdrawnSlots(const NodeRecord& record, v1::Node& node);

}  // namespace ballast
