#include "server/web/prometheus.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <ranges>
#include <set>

#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "server/core/views.h"
#include "server/rpc/job_queries.h"
#include "server/web/cluster_statistics.h"

namespace ballast {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

// So that one job cannot flood Prometheus with series.
constexpr int kMostMetricsPerJob = 50;

class Gauges {
 public:
  template <typename Number>
  void Add(const std::string& name, const char* help, Labels labels, Number value) {
    // The format escapes only line feeds, quotes and backslashes.
    for (auto& label : labels) label.value = Printable(label.value);
    // Two names may now be spelt alike, and a series must not come twice.
    if (!series_.emplace(name, labels).second) return;
    prometheus::MetricFamily& family = families_[name];
    family.name = "ballast_" + name;
    family.help = help;
    family.type = prometheus::MetricType::Gauge;
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = std::move(labels);
    metric.gauge.value = static_cast<double>(value);
  }

  std::vector<prometheus::MetricFamily> Take() && {
    std::vector<prometheus::MetricFamily> all;
    all.reserve(families_.size());
    for (auto& [name, family] : families_) all.push_back(std::move(family));
    return all;
  }

 private:
  std::map<std::string, prometheus::MetricFamily> families_;
  std::set<std::pair<std::string, Labels>> series_;
};

Labels With(Labels labels, const Labels& more) {
  labels.insert(labels.end(), more.begin(), more.end());
  return labels;
}

void AddStatistics(const ClusterStatistics& statistics, Gauges& gauges) {
  for (const auto& [state, count] : statistics.jobs) {
    gauges.Add("jobs", "Jobs in each state.", {{"state", ShortName(state)}}, count);
  }
  for (const auto& [state, count] : statistics.nodes) {
    gauges.Add("nodes", "Nodes in each state.", {{"state", ShortName(state)}}, count);
  }
  for (const auto& [device, slots] : statistics.slots) {
    const Labels labels = {{"device", ShortName(device)}};
    gauges.Add("slots_ready", "Healthy slots on nodes that take workers.", labels, slots.ready);
    gauges.Add("slots_busy", "Slots that jobs hold.", labels, slots.busy);
    gauges.Add("slots_withdrawn", "Slots that are out of service after a fault.", labels,
               slots.withdrawn);
    gauges.Add("slots_needed", "Slots that would let every unfinished job run.", labels,
               slots.needed);
    gauges.Add("slots_wanted", "Slots that would give every unfinished job its most workers.",
               labels, slots.wanted);
  }
}

void AddSlots(const v1::Node& node, Gauges& gauges) {
  if (node.state() == v1::NODE_STATE_LOST) return;
  for (const v1::Slot& slot : node.slots()) {
    const Labels labels = {{"node", node.name()}, {"slot", slot.id()}};
    if (!slot.fault().empty()) {
      gauges.Add("slot_withdrawn", "1 for each slot that is out of service after a fault.",
                 With(labels, {{"fault", slot.fault()}}), 1);
    }
    if (slot.device() != v1::DEVICE_GPU) continue;
    gauges.Add("gpu_memory_used_bytes", "As the driver reports it.", labels,
               slot.memory_used_bytes());
    gauges.Add("gpu_memory_capacity_bytes", "As the driver reports it.", labels,
               slot.memory_total_bytes());
  }
}

// Prometheus gives each series a label `job` of its own.
void AddJob(const v1::Job& job, Gauges& gauges) {
  const Labels labels = {{"job_id", job.id()}, {"job_name", job.name()}, {"owner", job.owner()}};
  gauges.Add("job_step", "Steps completed.", labels, job.step());
  gauges.Add("job_last_step", "The step at which the job ends.", labels, job.total_steps());
  gauges.Add("job_workers", "Slots that the job holds.", labels, job.workers_size());
  gauges.Add("job_stepping", "1 while the job takes steps.", labels, job.stepping());
  gauges.Add("job_samples_per_second", "Over the last few seconds.", labels,
             job.samples_per_second());
  gauges.Add("job_generation", "Memberships so far.", labels, job.generation());
  gauges.Add("job_exact", "1 while the result is that of an undisturbed run.", labels,
             job.same_bits());
  gauges.Add("job_verified_step", "The last step that passed an audit.", labels,
             job.verified_step());
  if (job.has_latest_checkpoint()) {
    gauges.Add("job_checkpoint_step", "The step of the newest checkpoint.", labels,
               job.latest_checkpoint().step());
    gauges.Add("job_checkpoint_timestamp_seconds", "When the newest checkpoint was recorded.",
               labels, job.latest_checkpoint().time().seconds());
  }
  const std::map<std::string, double> metrics(job.metrics().begin(), job.metrics().end());
  for (int others = 0; const auto& [name, value] : metrics) {
    if (name != "loss" && name != "eval_loss" && ++others > kMostMetricsPerJob) continue;
    gauges.Add("job_metric", "The latest value of each of the job's metrics.",
               With(labels, {{"metric", name}}), value);
  }
  for (const v1::Worker& worker : job.workers()) {
    const Labels where = With(labels, {{"node", worker.node()}, {"slot", worker.slot()}});
    gauges.Add("worker_memory_bytes", "Tensors on its GPU, or a CPU worker's resident memory.",
               where, worker.memory_bytes());
    gauges.Add("worker_peak_memory_bytes", "The most that it has been.", where,
               worker.peak_memory_bytes());
  }
}

prometheus::MetricFamily Summarize(const Coordinator::PassTimes& times) {
  prometheus::ClientMetric metric;
  metric.summary.sample_count = times.count;
  metric.summary.sample_sum = absl::ToDoubleSeconds(times.sum);
  std::vector<absl::Duration> sorted;
  std::ranges::copy(std::views::values(times.recent), std::back_inserter(sorted));
  std::ranges::sort(sorted);
  for (const double quantile : {0.5, 1.0}) {
    if (sorted.empty()) break;
    const auto rank = static_cast<size_t>(quantile * static_cast<double>(sorted.size() - 1));
    metric.summary.quantile.push_back({quantile, absl::ToDoubleSeconds(sorted[rank])});
  }
  return {"ballast_pass_seconds",
          "The scheduling passes, with quantiles of the last minute's.",
          prometheus::MetricType::Summary,
          {metric}};
}

}  // namespace

absl::StatusOr<std::string> PrometheusText(Coordinator& coordinator) {
  Gauges gauges;
  AddStatistics(coordinator.Read(CountCluster), gauges);
  std::vector<v1::Node> nodes;
  coordinator.Read([&](const Cluster& cluster) {
    for (const auto& [name, node] : cluster.nodes()) nodes.push_back(ViewNode(cluster, node));
  });
  for (const v1::Node& node : nodes) AddSlots(node, gauges);
  v1::ListJobsRequest request;
  request.add_states(v1::JOB_STATE_RUNNING);
  do {
    ASSIGN_OR_RETURN(const v1::ListJobsResponse page, FindJobs(coordinator, {}, request));
    for (const v1::Job& job : page.jobs()) AddJob(job, gauges);
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  std::vector<prometheus::MetricFamily> families = std::move(gauges).Take();
  families.push_back(Summarize(coordinator.pass_times()));
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace ballast
