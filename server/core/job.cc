#include "server/core/job.h"

#include <absl/strings/str_format.h>

#include "common/proto.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

template <typename Workers>
auto* FindIn(Workers& workers, int id) {
  // Ids are handed out in ascending order, and removal keeps the order.
  const auto found = std::partition_point(
      workers.begin(), workers.end(), [id](const WorkerRecord& each) { return each.id() < id; });
  return found != workers.end() && found->id() == id ? &*found : nullptr;
}

}  // namespace

bool Selects(const v1::JobSpec& spec, const v1::Node& node) {
  return std::ranges::all_of(spec.node_selector(), [&](const auto& wanted) {
    const auto label = node.labels().find(wanted.first);
    return label != node.labels().end() && label->second == wanted.second;
  });
}

std::string PoolName(const v1::Slot& slot, const v1::JobSpec& spec) {
  if (slot.device() != v1::DEVICE_GPU) return kCpuPool;
  return spec.mix_gpu_models() ? "GPUs of any model" : slot.model();
}

bool IsActive(const JobRecord& job) {
  return job.state() == v1::JOB_STATE_QUEUED || job.state() == v1::JOB_STATE_RUNNING;
}

const WorkerRecord* FindWorker(const JobRecord& job, int id) { return FindIn(job.workers(), id); }

WorkerRecord* FindWorker(JobRecord& job, int id) { return FindIn(*job.mutable_workers(), id); }

absl::StatusOr<const JobRecord*> JobOfLiveWorker(const Cluster& cluster, const v1::WorkerKey& key) {
  const JobRecord* job = cluster.job(key.job_id());
  const WorkerRecord* worker = job == nullptr ? nullptr : FindWorker(*job, key.worker());
  if (worker == nullptr || worker->state() == v1::WORKER_STATE_STOPPING) {
    return absl::AbortedError(absl::StrFormat(
        "the worker with the id %d is no longer part of job %s", key.worker(), key.job_id()));
  }
  return job;
}

std::vector<int> WorkersIn(const JobRecord& job, v1::WorkerState state) {
  std::vector<int> ids;
  for (const WorkerRecord& worker : job.workers()) {
    if (worker.state() == state) ids.push_back(worker.id());
  }
  return ids;
}

bool IsStaying(const WorkerRecord& worker) {
  return !worker.leaving() && worker.state() != v1::WORKER_STATE_DEPARTING &&
         worker.state() != v1::WORKER_STATE_STOPPING;
}

int RankOf(const WorkerRecord& worker) { return worker.has_rank() ? worker.rank() : worker.id(); }

void AssignRanks(JobRecord& job) {
  int rank = 0;
  for (const int id : job.generation().members()) {
    WorkerRecord* worker = FindWorker(job, id);
    if (worker != nullptr && worker->state() == v1::WORKER_STATE_MEMBER) worker->set_rank(rank++);
  }
  for (WorkerRecord& worker : *job.mutable_workers()) {
    if (worker.state() == v1::WORKER_STATE_STARTING || worker.state() == v1::WORKER_STATE_READY) {
      worker.set_rank(rank++);
    }
  }
}

std::string Describe(const WorkerRecord& worker) {
  return absl::StrFormat("rank %d on %s", RankOf(worker), worker.node());
}

int Replicas(const JobRecord& job) {
  if (IsPlainScript(job.spec())) return MaxWorkers(job.spec());
  if (job.has_training()) return job.training().replicas();
  const v1::Training& asked = job.spec().training();
  return asked.has_replicas() ? asked.replicas() : job.default_replicas();
}

v1::CheckpointPolicy PolicyOf(const JobRecord& job) {
  return ResolvePolicy(job.spec().checkpoint(), job.program_checkpoint());
}

int64_t SavedStep(const JobRecord& job) {
  return job.checkpoints().empty() ? 0 : job.checkpoints().rbegin()->step();
}

int64_t SettingsStep(const JobRecord& job) {
  return job.settings_steps().empty() ? 0 : *job.settings_steps().rbegin();
}

void NoteNewSettings(JobRecord& job) {
  if (SavedStep(job) > SettingsStep(job)) job.add_settings_steps(SavedStep(job));
  job.set_trusted_step(SavedStep(job));
}

int FewestWorkers(const JobRecord& job) {
  return std::max(MinWorkers(job.spec()), job.memory_floor());
}

int MostWorkers(const JobRecord& job) {
  return std::max(FewestWorkers(job), std::min(MaxWorkers(job.spec()), Replicas(job)));
}

std::string DescribeMemoryFloor(const JobRecord& job) {
  // A sharded job's floor may have been worked out in advance.
  return absl::StrFormat(
      "%s fewer than %d workers",
      IsSharded(job.training()) ? "does not fit in the memory of" : "ran out of memory on",
      job.memory_floor());
}

std::string SettingsThatSaveMemory(const JobRecord& job) {
  const v1::Training& training = job.training();
  std::string settings;
  if (training.sharding() == v1::SHARDING_NONE) settings = "training.sharding: optimizer, ";
  if (IsSharded(training) && StateCopies(training) > 1)
    settings = "a lower training.state_copies, ";
  return settings + "a higher training.accumulation or a lower training.batch_norm_group";
}

int NextFasterCount(int replicas, int workers) {
  const int busiest = (replicas + workers - 1) / workers;
  return busiest == 1 ? replicas + 1 : (replicas + busiest - 2) / (busiest - 1);
}

void StopWorker(WorkerRecord& worker, absl::Duration grace, absl::Time now) {
  if (grace == absl::ZeroDuration()) worker.set_kill(true);
  if (worker.state() == v1::WORKER_STATE_STOPPING) return;
  worker.set_state(v1::WORKER_STATE_STOPPING);
  *worker.mutable_kill_time() = ToTimestamp(now + grace);
}

void EndJob(JobRecord& job, v1::JobState target, std::string message, absl::Time now) {
  job.set_target(target);
  job.set_message(std::move(message));
  for (WorkerRecord& worker : *job.mutable_workers()) {
    const bool orderly =
        target == v1::JOB_STATE_SUCCEEDED && worker.state() == v1::WORKER_STATE_MEMBER;
    const absl::Duration grace = orderly ? kExitGrace : absl::ZeroDuration();
    worker.set_finishing(orderly && worker.outlives_training());
    StopWorker(worker, worker.has_script() ? StopTimeout(job.spec()) : grace, now);
  }
}

bool IsFinishing(const JobRecord& job) {
  return std::ranges::any_of(job.workers(), &WorkerRecord::finishing);
}

}  // namespace ballast
