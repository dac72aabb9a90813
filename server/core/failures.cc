#include "server/core/failures.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "common/proto.h"
#include "common/text.h"
#include "server/core/generations.h"
#include "server/core/job.h"
#include "server/core/tokens.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

// 0.5 s after the first failure, doubling up to about a minute.
absl::Duration Backoff(int failures) {
  return absl::Milliseconds(500) * (1 << std::clamp(failures - 1, 0, 7));
}

// A program that has run for longer may have got further, whatever its last lines say.
constexpr absl::Duration kStartUpTime = absl::Minutes(1);

// Equal for two failures only if the second is an exact repeat. 0 if that could not be told.
uint64_t SignatureOf(const v1::Failure& failure, const WorkerRecord& worker, absl::Time now) {
  const std::hash<std::string> hash;
  if (failure.has_step()) return hash(absl::StrCat(failure.step(), " ", failure.cause()));
  const bool may_have_trained = (worker.joined() || worker.has_script()) &&
                                now - FromTimestamp(worker.place_time()) > kStartUpTime;
  if (failure.log_tail().empty() || may_have_trained) return 0;
  return hash(failure.cause() + absl::StrJoin(failure.log_tail(), "\n"));
}

// A traceback may follow the cause's first line.
std::string WithRemark(std::string cause, const std::string& remark) {
  return cause.insert(FirstLine(cause).size(), " (" + remark + ")");
}

// The members that hold the state save it first, so that a resume loses no step. They get one try.
void FailAfterSaving(JobRecord& job, std::string message, Draft& draft) {
  const bool has_state = std::ranges::any_of(job.workers(), [](const WorkerRecord& worker) {
    return worker.state() == v1::WORKER_STATE_MEMBER && worker.settled_generation() > 0;
  });
  if (!has_state || IsPlainScript(job.spec())) {
    EndJob(job, v1::JOB_STATE_FAILED, std::move(message), draft.now());
    return;
  }
  job.set_target(v1::JOB_STATE_FAILED);
  job.set_message(std::move(message));
}

// The other workers run on: one of them may be writing the result.
void FailAfterTraining(JobRecord& job, v1::Failure failure) {
  if (job.target() != v1::JOB_STATE_SUCCEEDED) return;
  failure.set_cause("training finished and was saved, but then " + failure.cause());
  job.set_target(v1::JOB_STATE_FAILED);
  job.set_message(failure.cause());
  *job.mutable_failure() = std::move(failure);
}

void CountFailure(JobRecord& job, Blame blame, const v1::Failure& failure, uint64_t signature,
                  Draft& draft) {
  // It has given up already, and this is the end of its last save.
  if (job.target() == v1::JOB_STATE_FAILED && !IsPlainScript(job.spec())) {
    draft.Record(job, v1::EVENT_KIND_WARNING, "could not save before failing: " + failure.cause());
    EndJob(job, v1::JOB_STATE_FAILED, job.message(), draft.now());
    return;
  }
  const bool is_repeat = job.failures() > 0 && signature != 0 &&
                         signature == job.failure_signature() && !job.spec().has_max_restarts();
  job.set_failure_signature(signature);
  if (job.failures() == 0 || blame == Blame::kPermanent || is_repeat) {
    *job.mutable_failure() = failure;
  }
  job.set_failures(job.failures() + 1);
  if (IsPlainScript(job.spec()) && blame != Blame::kPermanent)
    job.set_failed_generation(job.generation().number());
  // A permanent failure is told once, by the job's change of state. It may be the state's own
  // fault, so nothing is saved.
  if (blame == Blame::kPermanent) {
    EndJob(job, v1::JOB_STATE_FAILED, failure.cause(), draft.now());
    return;
  }
  draft.Record(job, v1::EVENT_KIND_FAILURE, failure.cause());
  if (is_repeat || job.failures() > MaxRestarts(job.spec())) {
    const std::string& cause = job.failure().cause();
    const std::string why = is_repeat ? "gave up, because a retry failed in the same way"
                                      : "gave up after " + Count(job.failures() - 1, "restart");
    FailAfterSaving(job, job.failures() > 1 ? WithRemark(cause, why) : cause, draft);
    return;
  }
  if (blame == Blame::kCrash && job.failures() == 1) return;
  *job.mutable_start_after() = ToTimestamp(draft.now() + Backoff(job.failures()));
  if (blame == Blame::kError) *job.mutable_train_after() = job.start_after();
}

void LoseJoiner(JobRecord& job, Blame blame, const v1::Failure& failure, uint64_t signature,
                Draft& draft) {
  const int members = static_cast<int>(WorkersIn(job, v1::WORKER_STATE_MEMBER).size());
  if (members >= FewestWorkers(job)) {
    // A job that trains well does not fail because it could not grow.
    job.set_failed_joins(job.failed_joins() + 1);
    *job.mutable_start_after() = ToTimestamp(draft.now() + Backoff(job.failed_joins()));
    draft.Record(job, v1::EVENT_KIND_WARNING,
                 WithRemark(failure.cause(), "training goes on without it"));
    return;
  }
  // The others that are starting would only echo this failure.
  for (const int id : WorkersIn(job, v1::WORKER_STATE_STARTING)) {
    StopWorker(*FindWorker(job, id), absl::ZeroDuration(), draft.now());
  }
  CountFailure(job, blame, failure, signature, draft);
}

// A script's other ranks fail on a broken connection long before their peer's node is found lost.
void ForgiveEchoOfLostNode(JobRecord& job, Draft& draft) {
  if (job.failures() == 0 || job.failed_generation() != job.generation().number() ||
      !IsPlainScript(job.spec())) {
    return;
  }
  job.clear_failed_generation();
  job.set_failures(job.failures() - 1);
  if (job.failures() == 0) job.clear_failure();
  if (job.target() == v1::JOB_STATE_FAILED) {
    job.set_target(v1::JOB_STATE_RUNNING);
    job.clear_message();
  }
  draft.Record(job, v1::EVENT_KIND_WORKER_LOST, "a node was lost, so that failure is not counted");
}

// Changes the one setting that frees the most memory. False if none is left.
bool Adapt(JobRecord& job, Draft& draft) {
  v1::Training& training = *job.mutable_training();
  v1::Training& asked = *job.mutable_spec()->mutable_training();
  const int workers = job.generation().members_size();
  const int hosted = (training.replicas() + workers - 1) / workers;
  const int live = std::min(
      hosted, training.has_batch_norm_group() ? training.batch_norm_group() : training.replicas());
  if (live > 1) {
    training.set_batch_norm_group(live / 2);
    asked.set_batch_norm_group(live / 2);
    draft.EndSameBits(job, absl::StrCat("out of memory: batch_norm_group is now ", live / 2));
    return true;
  }
  const int passes =
      std::min(training.accumulation() * 2, training.global_batch() / training.replicas());
  if (passes == training.accumulation()) return false;
  training.set_accumulation(passes);
  asked.set_accumulation(passes);
  draft.EndSameBits(job, absl::StrCat("out of memory: accumulation is now ", passes));
  return true;
}

bool MayTurnOnSharding(const v1::Training& training) {
  return !training.has_sharding() && ShardingKeepsTheBits(training);
}

// The least count at which a worker needs less memory than in the current generation. It hosts
// fewer replicas there, or holds fewer shards.
int NextRoomierCount(const JobRecord& job) {
  const int workers = job.generation().members_size() - job.generation().handing_over_size();
  const int faster = NextFasterCount(Replicas(job), workers);
  const int copies = StateCopies(job.training());
  // With more workers than copies, they would have asked for sharding if it were of use.
  const bool shards =
      IsSharded(job.training()) || (MayTurnOnSharding(job.training()) && workers <= copies);
  return shards ? std::min(faster, std::max(workers, copies) + 1) : faster;
}

std::string ShardingAdvice(const v1::Training& training) {
  if (training.sharding() == v1::SHARDING_NONE) return "set training.sharding: optimizer, ";
  return IsSharded(training) && StateCopies(training) > 1 ? "lower training.state_copies, " : "";
}

}  // namespace

void LoseWorker(JobRecord& job, WorkerRecord& worker, Blame blame, v1::Failure failure,
                Draft& draft) {
  const v1::WorkerState was = worker.state();
  // Until the survivors of one loss have settled, further deaths belong to the same incident.
  const bool recovering = job.broken_through() >= job.generation().number() ||
                          (job.generation().recovery() && !IsSettled(job));
  StopWorker(worker, absl::ZeroDuration(), draft.now());
  const uint64_t signature = blame == Blame::kError ? SignatureOf(failure, worker, draft.now()) : 0;
  failure.set_cause(absl::StrCat(Describe(worker), " ", failure.cause()));
  failure.set_worker(worker.id());
  failure.set_rank(RankOf(worker));
  failure.set_node(worker.node());
  if (worker.finishing()) FailAfterTraining(job, failure);
  worker.clear_finishing();
  if (was == v1::WORKER_STATE_STOPPING) return;
  job.set_broken_through(std::max(job.broken_through(), worker.generation()));

  const bool member = was == v1::WORKER_STATE_MEMBER;
  if (blame == Blame::kNobody) {
    draft.Record(job, v1::EVENT_KIND_NOTE, failure.cause());
  } else if (blame == Blame::kCluster || was == v1::WORKER_STATE_DEPARTING ||
             (member && recovering && blame != Blame::kPermanent)) {
    draft.Record(job, v1::EVENT_KIND_WORKER_LOST, failure.cause());
  } else if (member) {
    CountFailure(job, blame, failure, signature, draft);
  } else {
    LoseJoiner(job, blame, failure, signature, draft);
  }
}

void LoseWorker(JobRecord& job, WorkerRecord& worker, Blame blame, const std::string& cause,
                Draft& draft) {
  v1::Failure failure;
  failure.set_cause(cause);
  LoseWorker(job, worker, blame, std::move(failure), draft);
}

void LoseNode(const NodeRecord& node, const std::string& cause, Draft& draft) {
  const std::string& name = node.node().name();
  draft.Edit(node).mutable_node()->set_state(v1::NODE_STATE_LOST);
  *draft.Edit(node).mutable_lost_time() = ToTimestamp(draft.now());
  for (const std::string& id : draft.cluster().JobsOn(name)) {
    JobRecord& job = draft.Edit(*draft.cluster().job(id));
    if (std::ranges::count(job.workers(), name, &WorkerRecord::node) > 0)
      ForgiveEchoOfLostNode(job, draft);
    for (WorkerRecord& worker : *job.mutable_workers()) {
      if (worker.node() == name) {
        LoseWorker(job, worker, Blame::kCluster, cause, draft);
      }
    }
    EraseIf(*job.mutable_workers(), [&](const WorkerRecord& each) { return each.node() == name; });
  }
}

void FailGeneration(JobRecord& job, const std::string& cause, Draft& draft) {
  job.set_broken_through(job.generation().number());
  v1::Failure failure;
  failure.set_cause(absl::StrFormat("generation %d: %s", job.generation().number(), cause));
  CountFailure(job, Blame::kCrash, failure, /*signature=*/0, draft);
}

void RunOutOfMemory(JobRecord& job, const std::string& cause, Draft& draft) {
  job.set_broken_through(job.generation().number());
  if (job.target() == v1::JOB_STATE_FAILED) {
    FailGeneration(job, cause, draft);
    return;
  }
  if (IsSharded(job.training()) && job.generation().hold() &&
      job.generation().members_size() < FewestWorkers(job)) {
    // They were only to save and wait. Nobody can join before they have, so a retry would never
    // end.
    for (const int id : WorkersIn(job, v1::WORKER_STATE_MEMBER)) {
      StopWorker(*FindWorker(job, id), absl::ZeroDuration(), draft.now());
    }
    draft.Record(job, v1::EVENT_KIND_WARNING,
                 cause +
                     ". Too few workers are left to hold the state, so the job goes back to its "
                     "last checkpoint");
    return;
  }
  if (job.training().on_out_of_memory() == v1::OUT_OF_MEMORY_POLICY_ADAPT && Adapt(job, draft)) {
    return;
  }
  const int needed = std::max(job.memory_floor(), NextRoomierCount(job));
  const bool in_range = needed <= MostWorkers(job);
  const int cap = SlotCap(draft.cluster(), job.owner()).value_or(needed);
  if (in_range && needed <= cap) {
    job.set_memory_floor(needed);
    draft.Record(job, v1::EVENT_KIND_WARNING,
                 absl::StrFormat("%s. The job now needs at least %d workers", cause, needed));
    return;
  }
  v1::Failure failure;
  const std::string limit =
      in_range ? absl::StrFormat("The job needs %d workers, and %s. Raise the token's --max-slots",
                                 needed, DescribeCap(job.owner(), cap))
               : "Raise workers.max";
  failure.set_cause(absl::StrCat(cause, ". ", limit,
                                 " or training.accumulation, lower training.batch_norm_group or "
                                 "training.global_batch, ",
                                 ShardingAdvice(job.training()),
                                 "or set training.on_out_of_memory: adapt"));
  *job.mutable_failure() = failure;
  FailAfterSaving(job, failure.cause(), draft);
}

void ShardOrRunOutOfMemory(JobRecord& job, const std::string& cause, Draft& draft) {
  if (!MayTurnOnSharding(job.training()) || job.target() == v1::JOB_STATE_FAILED) {
    RunOutOfMemory(job, cause, draft);
    return;
  }
  job.set_broken_through(job.generation().number());
  job.mutable_training()->set_sharding(v1::SHARDING_OPTIMIZER);
  job.mutable_spec()->mutable_training()->set_sharding(v1::SHARDING_OPTIMIZER);
  draft.Record(job, v1::EVENT_KIND_WARNING,
               cause + ". To free memory, sharding is now on. The bits stay the same");
}

}  // namespace ballast
