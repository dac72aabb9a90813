#include "server/core/queues.h"

#include "common/proto.h"
#include "server/core/job.h"

namespace ballast {
namespace {

// All that decides whether and why the job waits.
std::string KindOf(const JobRecord& job) {
  JobRecord kind;
  kind.set_owner(job.owner());
  kind.set_pool(job.pool());
  kind.set_wait_reason(job.wait_reason());
  *kind.mutable_start_after() = job.start_after();
  *kind.mutable_excluded_nodes() = job.excluded_nodes();
  v1::JobSpec& spec = *kind.mutable_spec();
  spec.mutable_workers()->set_min(FewestWorkers(job));
  spec.set_device(job.spec().device());
  spec.set_mix_gpu_models(job.spec().mix_gpu_models());
  *spec.mutable_node_selector() = job.spec().node_selector();
  return CanonicalBytes(kind);
}

Queues::Queue::key_type RankOf(const JobRecord& job) {
  return {-int64_t{job.spec().priority()}, job.ticket()};
}

}  // namespace

void Queues::Add(const Job& job) { queues_[KindOf(job)][RankOf(job)] = &job; }

void Queues::Remove(const Job& job) {
  const auto queue = queues_.find(KindOf(job));
  queue->second.erase(RankOf(job));
  if (queue->second.empty()) queues_.erase(queue);
}

}  // namespace ballast
