#include "server/core/backups.h"

#include <absl/strings/str_format.h>

#include "server/core/job.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

// Further numbers may have been used, and have left no trace.
constexpr int kGap = 1000;
// No job comes near this, and the sums below must not overflow.
constexpr int kLimit = 1 << 30;

template <typename Number>
Number Beyond(Number number) {
  return ((number / kGap) + 2) * kGap;
}

}  // namespace

void SkipNumbersInUse(JobRecord& job, int64_t generation, int worker, Draft& draft) {
  const int64_t known = job.generation().number();
  if (generation <= known && worker < job.next_worker_id()) return;
  if (std::max<int64_t>({generation, worker, job.next_worker_id()}) > kLimit) return;
  // A worker's id shows how far an earlier restore has skipped.
  job.mutable_generation()->set_number(Beyond(std::max<int64_t>({generation, known, worker})));
  job.set_broken_through(job.generation().number());
  job.set_next_worker_id(Beyond(std::max(worker, job.next_worker_id())));
  // A resume since the backup would have deleted its store probe.
  if (WorkersIn(job, v1::WORKER_STATE_MEMBER).empty() && !IsPlainScript(job.spec()))
    job.clear_store_probe();
  draft.Record(job, v1::EVENT_KIND_WARNING,
               absl::StrFormat("the job has got further than the coordinator knew, as after a "
                               "restore from a backup. Its generations go on from %d",
                               job.generation().number()));
}

}  // namespace ballast
