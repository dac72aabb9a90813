#include "server/web/cluster_statistics.h"

#include "server/core/job.h"
#include "server/core/tokens.h"
#include "server/core/views.h"

namespace ballast {
namespace {

// With no node at all, as when a pool has been scaled to nothing, `auto` asks for GPUs.
v1::Device DeviceWanted(const JobRecord& job, const ClusterStatistics& statistics) {
  if (!job.pool().empty()) return job.pool() == kCpuPool ? v1::DEVICE_CPU : v1::DEVICE_GPU;
  const v1::Device asked = job.spec().device();
  if (asked == v1::DEVICE_CPU || asked == v1::DEVICE_GPU) return asked;
  const bool only_cpus = statistics.slots.at(v1::DEVICE_GPU).ready == 0 &&
                         statistics.slots.at(v1::DEVICE_CPU).ready > 0;
  return only_cpus ? v1::DEVICE_CPU : v1::DEVICE_GPU;
}

void CountNodes(const Cluster& cluster, ClusterStatistics& statistics) {
  for (const auto& [name, record] : cluster.nodes()) {
    const v1::NodeState state = StateOf(record);
    ++statistics.nodes[state];
    if (state == v1::NODE_STATE_LOST) continue;
    for (const v1::Slot& slot : record.node().slots()) {
      ClusterStatistics::Slots& slots = statistics.slots[slot.device()];
      const bool withdrawn = !slot.fault().empty() || (slot.device() == v1::DEVICE_GPU &&
                                                       !record.node().nccl_fault().empty());
      if (withdrawn) ++slots.withdrawn;
      if (!withdrawn && state == v1::NODE_STATE_READY) ++slots.ready;
    }
  }
}

void CountDemand(const Cluster& cluster, ClusterStatistics& statistics) {
  // By owner, what their token still allows.
  std::map<std::string, std::pair<int64_t, int64_t>> left;
  const auto take = [](int64_t& room, int64_t count) {
    const int64_t taken = std::min(room, count);
    room -= taken;
    return taken;
  };
  for (const auto& [serial, job] : cluster.active_jobs()) {
    ClusterStatistics::Slots& slots = statistics.slots[DeviceWanted(*job, statistics)];
    slots.busy += job->workers_size();
    if (job->target() != v1::JOB_STATE_RUNNING) continue;
    const int64_t cap = SlotCap(cluster, job->owner()).value_or(std::numeric_limits<int>::max());
    auto& [to_need, to_want] = left.try_emplace(job->owner(), cap, cap).first->second;
    slots.needed += take(to_need, FewestWorkers(*job));
    slots.wanted += take(to_want, MostWorkers(*job));
  }
}

}  // namespace

ClusterStatistics CountCluster(const Cluster& cluster) {
  ClusterStatistics statistics{.slots = {{v1::DEVICE_CPU, {}}, {v1::DEVICE_GPU, {}}}};
  for (int state = 1; state <= v1::JobState_MAX; ++state) {
    const auto known = static_cast<v1::JobState>(state);
    statistics.jobs[known] = cluster.CountJobs(known);
  }
  for (int state = 1; state <= v1::NodeState_MAX; ++state) {
    statistics.nodes[static_cast<v1::NodeState>(state)] = 0;
  }
  CountNodes(cluster, statistics);
  CountDemand(cluster, statistics);
  return statistics;
}

}  // namespace ballast
