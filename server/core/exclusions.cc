#include "server/core/exclusions.h"

#include <absl/strings/str_format.h>

#include <climits>

#include "common/proto.h"
#include "common/text.h"
#include "server/core/job.h"

namespace ballast {
namespace {

constexpr absl::Duration kFirstRetry = absl::Minutes(10);
constexpr absl::Duration kLongestRetry = absl::Hours(24);
// A job that has run so long has work in the store that its first node sees.
constexpr double kSecondsUntilEstablished = 600;
constexpr size_t kLongestReason = 1000;

// Until the job's own view of the store is borne out, it may be the store or the job's first node
// that is at fault. Only so many other nodes are blamed until then.
int MostExclusions(const JobRecord& job) {
  const bool borne_out = !job.checkpoints().empty() ||
                         job.running_seconds() > kSecondsUntilEstablished ||
                         std::ranges::any_of(job.workers(), [&](const WorkerRecord& each) {
                           const bool elsewhere = each.node() != job.store_probe().node();
                           if (each.has_script()) return elsewhere && each.pid() != 0;
                           return each.state() == v1::WORKER_STATE_MEMBER ||
                                  (elsewhere && each.state() == v1::WORKER_STATE_READY);
                         });
  if (borne_out) return INT_MAX;
  return job.has_store_probe() ? 1 : 3;
}

// How many slots like the worker's own the job could have on other nodes.
int SlotsElsewhere(const JobRecord& job, const WorkerRecord& worker, const Draft& draft) {
  const std::set<std::string> excluded = ExcludedNodes(job, draft.now());
  int count = 0;
  for (const auto& [name, stored] : draft.cluster().nodes()) {
    const NodeRecord& node = draft.Current(stored);
    if (name == worker.node() || excluded.contains(name) || node.drained() ||
        node.node().state() != v1::NODE_STATE_READY || !Selects(job.spec(), node.node())) {
      continue;
    }
    for (const v1::Slot& slot : node.node().slots()) {
      if (slot.fault().empty() && PoolName(slot, job.spec()) == job.pool()) ++count;
    }
  }
  return count;
}

}  // namespace

std::set<std::string> ExcludedNodes(const JobRecord& job, absl::Time now) {
  std::set<std::string> names;
  for (const v1::ExcludedNode& each : job.excluded_nodes()) {
    if (!each.has_retry_time() || now < FromTimestamp(each.retry_time())) names.insert(each.node());
  }
  return names;
}

void ExcludeNode(JobRecord& job, const std::string& node, const std::string& reason, bool retry,
                 Draft& draft) {
  // Each of its workers there tells the same.
  if (ExcludedNodes(job, draft.now()).contains(node)) return;
  auto& all = *job.mutable_excluded_nodes();
  EraseIf(all, [&](const auto& each) { return draft.cluster().node(each.node()) == nullptr; });
  const auto earlier = std::ranges::find(all, node, &v1::ExcludedNode::node);
  v1::ExcludedNode& entry = earlier == all.end() ? *all.Add() : *earlier;
  entry.set_node(node);
  entry.set_reason(ValidUtf8(reason.substr(0, kLongestReason)));
  entry.set_count(entry.count() + 1);
  entry.clear_retry_time();
  std::string until = "until its agent restarts";
  if (retry) {
    const absl::Duration wait =
        std::min(kFirstRetry * (1 << std::min(entry.count() - 1, 10)), kLongestRetry);
    *entry.mutable_retry_time() = ToTimestamp(draft.now() + wait);
    absl::StrAppend(&until, ", or for ", HumanDuration(wait));
  }
  draft.Record(job, v1::EVENT_KIND_WARNING,
               absl::StrFormat("%s; training goes on without it. The job leaves %s out %s",
                               entry.reason(), node, until));
}

bool ExcludeForStore(JobRecord& job, WorkerRecord& worker, const std::string& cause, Draft& draft) {
  if (SlotsElsewhere(job, worker, draft) < FewestWorkers(job)) return false;
  const auto excluded = std::ranges::count_if(job.excluded_nodes(), [&](const auto& each) {
    return each.has_retry_time() && each.node() != worker.node();
  });
  if (excluded >= MostExclusions(job)) {
    return false;
  }
  ExcludeNode(job, worker.node(), cause, /*retry=*/true, draft);
  StopWorker(worker, absl::ZeroDuration(), draft.now());
  job.set_broken_through(std::max(job.broken_through(), worker.generation()));
  return true;
}

void LiftExclusion(JobRecord& job, const std::string& node) {
  EraseIf(*job.mutable_excluded_nodes(), [&](const auto& each) { return each.node() == node; });
}

void LiftExclusions(const std::string& node, Draft& draft) {
  for (const auto& [serial, job] : draft.cluster().active_jobs()) {
    if (std::ranges::count(job->excluded_nodes(), node, &v1::ExcludedNode::node) > 0) {
      LiftExclusion(draft.Edit(*job), node);
    }
  }
}

}  // namespace ballast
