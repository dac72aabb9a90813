// Which of a job's checkpoints its policy keeps.
#pragma once

#include <set>

#include "ballast/v1/job.pb.h"

namespace ballast {

// Oldest first.
using CheckpointList = google::protobuf::RepeatedPtrField<v1::Checkpoint>;

// The one with the best score, or the earliest of those. Null if none has a score.
const v1::Checkpoint* BestCheckpoint(const v1::CheckpointPolicy& policy, const CheckpointList& all);

// Which end of a metric is the better, as one of the jobs' `keep_best` or else its name says.
v1::Best BestOf(const std::string& metric, const google::protobuf::RepeatedPtrField<v1::Job>& jobs);

std::set<int64_t> StepsToKeep(const v1::CheckpointPolicy& policy, const CheckpointList& all);

}  // namespace ballast
