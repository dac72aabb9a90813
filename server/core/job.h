// Questions about a job's record, and the smallest edits to it.
#pragma once

#include <string>
#include <vector>

#include "server/core/cluster.h"

namespace ballast {

// JobRecord.pool for a job that runs on no GPU.
inline constexpr char kCpuPool[] = "cpu";

// Whether the node has the labels in the spec's `node_selector`.
bool Selects(const v1::JobSpec& spec, const v1::Node& node);

// The slot's kind, as in JobRecord.pool.
std::string PoolName(const v1::Slot& slot, const v1::JobSpec& spec);

// Queued or running.
bool IsActive(const JobRecord& job);

// Null if the job has no such worker.
const WorkerRecord* FindWorker(const JobRecord& job, int id);
WorkerRecord* FindWorker(JobRecord& job, int id);

// Fails with ABORTED for a worker that is unknown or has been told to stop.
absl::StatusOr<const JobRecord*> JobOfLiveWorker(const Cluster& cluster, const v1::WorkerKey& key);

// Ids, in ascending order.
std::vector<int> WorkersIn(const JobRecord& job, v1::WorkerState state);

// Whether the job can count on the worker: it has not been asked to leave or to stop.
bool IsStaying(const WorkerRecord& worker);

// See Worker.rank in job.proto.
int RankOf(const WorkerRecord& worker);

// Numbers the generation's living members in order, and after them the workers that wait to join.
void AssignRanks(JobRecord& job);

// "rank 2 on node-b".
std::string Describe(const WorkerRecord& worker);

int Replicas(const JobRecord& job);

// The spec's checkpoint fields, then the program's.
v1::CheckpointPolicy PolicyOf(const JobRecord& job);

// That of its newest checkpoint, or 0.
int64_t SavedStep(const JobRecord& job);

// The step after which its present settings began.
int64_t SettingsStep(const JobRecord& job);
// They begin after its newest checkpoint. Earlier steps could not be taken again as they were.
void NoteNewSettings(JobRecord& job);

// The range that the job can really use, given its replicas and what fits in memory.
int FewestWorkers(const JobRecord& job);
int MostWorkers(const JobRecord& job);

// "ran out of memory on fewer than 4 workers", to follow the job's name.
std::string DescribeMemoryFloor(const JobRecord& job);

// The settings with which the job would need less memory: "a higher training.accumulation or ...".
std::string SettingsThatSaveMemory(const JobRecord& job);

// The busiest worker sets the pace, so only some counts are faster than the one below. This is the
// next such count, or one past the replicas if there is none.
int NextFasterCount(int replicas, int workers);

// Asks a worker to exit, and has it killed if it has not done so after `grace`.
void StopWorker(WorkerRecord& worker, absl::Duration grace, absl::Time now);

// Stops the workers, and heads for a state in which the job rests.
void EndJob(JobRecord& job, v1::JobState target, std::string message, absl::Time now);

// Whether training has finished, and the rest of the program still runs in some worker.
bool IsFinishing(const JobRecord& job);

// How long a worker whose work is done may take to exit.
inline constexpr absl::Duration kExitGrace = absl::Seconds(30);

}  // namespace ballast
