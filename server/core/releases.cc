#include "server/core/releases.h"

#include <absl/strings/str_format.h>

#include <cstring>

#include "common/text.h"
#include "server/core/exclusions.h"
#include "server/core/job.h"
#include "server/core/respecify.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

struct IsOlder {
  bool operator()(const std::string& one, const std::string& other) const {
    return strverscmp(one.c_str(), other.c_str()) < 0;
  }
};

// 0.2 does not say its own.
std::string NameOf(const std::string& release) { return release.empty() ? "0.2" : release; }

// A setting of the job that a worker of 0.2 would ignore, or "".
std::string SettingAfter02(const JobRecord& job) {
  const v1::Training& training = job.training();
  if (IsSharded(training)) return "training.sharding";
  if (training.on_loss_spike() > v1::LOSS_SPIKE_POLICY_IGNORE) return "training.on_loss_spike";
  if (!training.skip_steps().empty()) return "training.skip_steps";
  if (training.audit_every_steps() > 0) return "training.audit_every_steps";
  if (training.has_lr_scale()) return "training.lr_scale";
  if (training.init_from().has_step()) return "training.init_from.step";
  if (NextStop(job)) return "pause_at_step";
  if (training.numerics() > kFirstNumerics) return "the job's training.numerics";
  return "";
}

// Why the job can never use the worker, or "".
std::string WhyTooOld(const JobRecord& job, const WorkerRecord& worker) {
  const std::string runs =
      absl::StrCat(worker.node(), " runs the job with Ballast ", NameOf(worker.release()));
  if (IsOlder()(worker.release(), job.release())) {
    return absl::StrCat(runs, ", and the job has moved to ", job.release());
  }
  const std::string setting = worker.release().empty() ? SettingAfter02(job) : "";
  return setting.empty() ? "" : absl::StrCat(runs, ", which lacks ", setting);
}

void LetOldWorkersGo(JobRecord& job, Draft& draft) {
  for (WorkerRecord& worker : *job.mutable_workers()) {
    if (!IsStaying(worker) || worker.state() == v1::WORKER_STATE_STARTING) continue;
    const std::string why = WhyTooOld(job, worker);
    if (why.empty()) continue;
    worker.set_leaving(true);
    ExcludeNode(job, worker.node(), why, /*retry=*/false, draft);
  }
}

}  // namespace

void ChooseRelease(JobRecord& job, Draft& draft) {
  if (job.target() != v1::JOB_STATE_RUNNING) return;
  LetOldWorkersGo(job, draft);
  // One that is starting has yet to be counted.
  if (!WorkersIn(job, v1::WORKER_STATE_STARTING).empty()) return;
  std::map<std::string, int, IsOlder> counts;
  for (const WorkerRecord& worker : job.workers()) {
    if (IsStaying(worker)) ++counts[worker.release()];
  }
  if (counts.empty()) return;
  const std::string best =
      std::ranges::max_element(counts.rbegin(), counts.rend(), {}, [](const auto& entry) {
        return entry.second;
      })->first;
  if (best == job.release()) return;
  if (!WorkersIn(job, v1::WORKER_STATE_MEMBER).empty()) {
    draft.Record(job, v1::EVENT_KIND_NOTE,
                 absl::StrFormat("saving, to move from the workers of Ballast %s to those of %s",
                                 NameOf(job.release()), best));
  }
  job.set_release(best);
  LetOldWorkersGo(job, draft);
}

bool FitsRelease(const JobRecord& job, const WorkerRecord& worker) {
  return worker.release() == job.release() &&
         std::ranges::all_of(job.workers(), [&](const WorkerRecord& each) {
           return each.state() != v1::WORKER_STATE_MEMBER || each.release() == job.release();
         });
}

std::string DescribeWaitingRelease(const JobRecord& job) {
  if (!WorkersIn(job, v1::WORKER_STATE_STARTING).empty()) return "";
  const auto count = std::ranges::count_if(job.workers(), [&](const WorkerRecord& worker) {
    return worker.state() == v1::WORKER_STATE_READY && worker.release() != job.release();
  });
  if (count == 0) return "";
  return absl::StrCat("; ", Count(count, "worker"),
                      " of a newer release will take over once more nodes are upgraded");
}

}  // namespace ballast
