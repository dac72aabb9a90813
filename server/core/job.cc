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

bool IsActive(const JobRecord& job) {
  return job.state() == v1::JOB_STATE_QUEUED || job.state() == v1::JOB_STATE_RUNNING;
}

const WorkerRecord* FindWorker(const JobRecord& job, int id) { return FindIn(job.workers(), id); }

WorkerRecord* FindWorker(JobRecord& job, int id) { return FindIn(*job.mutable_workers(), id); }

absl::StatusOr<const JobRecord*> JobOfLiveWorker(const Cluster& cluster, const v1::WorkerKey& key) {
  const JobRecord* job = cluster.job(key.job_id());
  const WorkerRecord* worker = job == nullptr ? nullptr : FindWorker(*job, key.worker());
  if (worker == nullptr || worker->state() == v1::WORKER_STATE_STOPPING) {
    return absl::AbortedError(
        absl::StrFormat("worker %d is no longer part of job %s", key.worker(), key.job_id()));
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

std::string Describe(const WorkerRecord& worker) {
  return absl::StrFormat("worker %d on %s", worker.id(), worker.node());
}

int Replicas(const JobRecord& job) {
  if (IsPlainScript(job.spec())) return MaxWorkers(job.spec());
  if (job.has_training()) return job.training().replicas();
  const v1::Training& asked = job.spec().training();
  return asked.has_replicas() ? asked.replicas() : job.default_replicas();
}

int FewestWorkers(const JobRecord& job) {
  return std::max(MinWorkers(job.spec()), job.memory_floor());
}

int MostWorkers(const JobRecord& job) {
  return std::max(FewestWorkers(job), std::min(MaxWorkers(job.spec()), Replicas(job)));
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
    StopWorker(worker, worker.has_script() ? StopTimeout(job.spec()) : grace, now);
  }
}

absl::Status FitReplicasToWorkers(JobRecord& job, Draft& draft) {
  const int replicas = Replicas(job);
  if (MinWorkers(job.spec()) <= replicas) return absl::OkStatus();
  const int wanted = MaxWorkers(job.spec());
  const v1::Training& training = job.has_training() ? job.training() : job.spec().training();
  const int passes = std::max(1, training.accumulation());
  if (training.has_global_batch() && training.global_batch() / passes < wanted) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "workers: %d workers need as many replicas, and a global_batch of %d allows at most %d",
        wanted, training.global_batch(), training.global_batch() / passes));
  }
  job.mutable_spec()->mutable_training()->set_replicas(wanted);
  if (job.has_training()) job.mutable_training()->set_replicas(wanted);
  draft.EndSameBits(job, absl::StrFormat("cut from %d into %d replicas, to run on %d workers",
                                         replicas, wanted, wanted));
  return absl::OkStatus();
}

void NoteInexactSettings(JobRecord& job, Draft& draft) {
  if (job.training().reduction() == v1::REDUCTION_FAST) {
    draft.EndSameBits(job, "reduction: fast sums gradients in an order that follows the workers");
  }
  if (!job.training().deterministic()) {
    draft.EndSameBits(job, "deterministic: false allows kernels that vary from run to run");
  }
}

}  // namespace ballast
