#include "worker/run/session.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <format>

#include "common/proto.h"
#include "common/text.h"
#include "common/uri.h"
#include "common/worker_env.h"
#include "spec/defaults.h"
#include "worker/run/convert.h"
#include "worker/run/init_from.h"
#include "worker/run/rendezvous_store.h"
#include "worker/run/restore.h"
#include "worker/train/bytes.h"
#include "worker/train/evaluator.h"
#include "worker/train/state_copy.h"

namespace ballast {
namespace {

// In float16 each skip halves the loss scale, so this is far more than finding a good one takes.
constexpr int64_t kMostSkipsInARow = 25;
constexpr int64_t kSmallSharedMemory = 256 << 20;
constexpr absl::Duration kDestroyGroupTimeout = absl::Seconds(30);

// What cuBLAS and the driver allocate for themselves fails with no type of its own.
bool IsOutOfMemory(const c10::Error& error) {
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         absl::StrContains(error.msg(), "_STATUS_ALLOC_FAILED") ||
         absl::StrContains(error.msg(), "CUDA error: out of memory");
}

// A container gets 64 MiB unless it asks, and NCCL then fails without saying why.
void WarnOfSmallSharedMemory(CoordinatorClient& coordinator) {
  struct statvfs info{};
  if (statvfs("/dev/shm", &info) != 0) return;
  const auto bytes = static_cast<int64_t>(info.f_blocks * info.f_frsize);
  if (bytes == 0 || bytes > kSmallSharedMemory) return;
  coordinator.Notify(
      v1::EVENT_KIND_WARNING,
      std::format("/dev/shm has only {} where worker {} runs. NCCL needs about 1 GiB; in a "
                  "container, set --shm-size or mount a memory volume there",
                  HumanBytes(bytes), coordinator.worker()));
}

v1::Point TimeOf(const StepResult& result, absl::Duration whole, absl::Duration saving) {
  v1::Point point;
  v1::StepTime& seconds = *point.mutable_seconds();
  seconds.set_data(result.data_seconds);
  seconds.set_waiting(result.waiting_seconds);
  seconds.set_saving(absl::ToDoubleSeconds(saving));
  seconds.set_compute(std::max(
      0.0, absl::ToDoubleSeconds(whole - saving) - result.data_seconds - result.waiting_seconds));
  return point;
}

}  // namespace

Session::Session(Program& program, const Device& device, CoordinatorClient& coordinator,
                 v1::JoinResponse job, const std::string& platform)
    : device_(device),
      coordinator_(coordinator),
      job_(std::move(job)),
      dataset_size_(program.training_data().size()),
      step_timeout_(StepTimeout(job_.spec())),
      startup_timeout_(StartupTimeout(job_.spec())),
      settings_(ToSettings(job_.spec().training())),
      staging_(device),
      state_(program, settings_, device),
      checkpointer_(coordinator, device, settings_, state_, job_, platform) {}

void Session::Run() {
  coordinator_.UpdateStatus([](v1::WorkerStatus& status) { status.set_ready(true); });
  try {
    while (true) ServeGeneration();
  } catch (const Dismissed&) {
    checkpointer_.FinishWriting();
    if (outcome_) DestroyGroup();
    throw;
  } catch (const Orphaned&) {
    if (holding_ == Holding::kJobState) checkpointer_.SaveAlone(membership_);
    throw;
  } catch (const PermanentError&) {
    coordinator_.Close();  // The metrics up to the failure are worth having.
    throw;
  }
}

void Session::ServeGeneration() {
  coordinator_.SetActivity("waiting for a generation", absl::InfiniteDuration());
  membership_ = coordinator_.EnterNextGeneration();
  settings_ = ToSettings(membership_.generation.training());
  if (membership_.size() > parking_since_size_) workarounds_.parking = false;
  try {
    Connect();
    AgreeOnState();
    Train();
  } catch (const GroupBroken& error) {
    ReportBroken(v1::BREAK_KIND_COLLECTIVE, error.what());
  } catch (const ProgramError& error) {
    if (!membership_.cancellation->cancelled()) throw;
    // If it was more than the echo of a broken group, it will come again.
    ReportBroken(v1::BREAK_KIND_COLLECTIVE, error.what());
  } catch (const c10::Error& error) {
    if (IsOutOfMemory(error)) {
      HandleOutOfMemory(MessageOf(error));
    } else if (SingleRows::IsRefusal(error) && !std::exchange(workarounds_.single_rows, true)) {
      ReportBroken(v1::BREAK_KIND_RETRY, MessageOf(error));
    } else {
      throw;
    }
  }
  DestroyGroup();
}

void Session::Train() {
  const bool stopped_before = state_.progress.stopped;
  // Its peers may not have been asked to stop. They learn of it as they would of a step they
  // missed.
  const auto spread_stop = [&] {
    if (state_.progress.stopped == stopped_before) return false;
    ReportBroken(v1::BREAK_KIND_RETRY, "the program asked to stop");
    return true;
  };
  EvaluateIfDue();
  if (spread_stop()) return;
  while (!Finished() && !membership_.generation.hold()) {
    const Votes votes = TakeStep();
    if (spread_stop()) return;
    EvaluateIfDue();
    if (spread_stop()) return;
    if (!Finished()) checkpointer_.ActOn(votes, membership_);
    if (votes.regroup) return;
  }
  if (Finished()) {
    trainer_.reset();  // Its loaders must be done before the program goes on.
    outcome_ = {state_.progress.step, state_.progress.metrics, checkpointer_.UriNow(membership_)};
    state_.replicas().evaluator().LoadBuffers(state_.weights().buffers);
  }
  checkpointer_.SaveAndWait(membership_, Finished());
}

void Session::Connect() {
  if (holding_ == Holding::kInitialState && membership_.size() > 1)
    WarnOfSmallSharedMemory(coordinator_);
  // Its peers may be in the middle of a step or an evaluation, so this can take as long as those.
  coordinator_.SetActivity("connecting to its peers", startup_timeout_);
  const absl::Duration last_resort =
      std::min(2 * (startup_timeout_ + step_timeout_), absl::Hours(240));
  group_ = device_.Connect({.rank = membership_.rank,
                            .size = membership_.size(),
                            .store = NewRendezvousStore(coordinator_, membership_),
                            .address = GetEnv(kNodeAddressVariable, "127.0.0.1"),
                            .timeout = absl::ToChronoMilliseconds(last_resort),
                            .cancellation = membership_.cancellation});
}

void Session::AgreeOnState() {
  struct Claim {
    // Orders what the workers hold. Survivors of a loss may be a step or an evaluation apart.
    int64_t version;
    int64_t dataset_size;
    uint64_t shape;
  };
  constexpr int64_t kJobStateVersion = 2;
  const Progress& progress = state_.progress;
  Claim mine{static_cast<int64_t>(holding_), dataset_size_, ShapeOf(state_)};
  if (holding_ == Holding::kJobState) {
    mine.version += (3 * progress.step) + (progress.evaluated ? 1 : 0) + (progress.stopped ? 1 : 0);
  }
  const auto claims = DecodeEach<Claim>(group_->GatherBytes(Encode(mine)));
  const auto best = std::ranges::max_element(claims, {}, &Claim::version);
  if (best->dataset_size != mine.dataset_size || best->shape != mine.shape) {
    throw std::runtime_error(std::format(
        "its model or its data ({} samples) differs from its peers' ({} samples). Every node needs "
        "the same program and data",
        mine.dataset_size, best->dataset_size));
  }

  const bool cold = best->version < kJobStateVersion;
  const auto source = static_cast<int>(best - claims.begin());
  // At a fresh start all take one worker's state, in case the task's model is not fully seeded.
  const bool behind = cold ? group_->rank() != source : mine.version < best->version;
  if (cold || behind) holding_ = Holding::kNothing;
  if (!cold || !Restorer(coordinator_, *group_, staging_, startup_timeout_)
                    .RestoreNewest(membership_.generation, job_.checkpoint_folder(), state_)) {
    if (best->version == 0) throw Orphaned("no worker has a whole state, so all must start afresh");
    if (cold && !behind) TakeFirstWeights();
    if (!behind) holding_ = Holding::kJobState;
    if (group_->size() > 1 &&
        (cold || std::ranges::min(claims, {}, &Claim::version).version < best->version)) {
      CopyState(*group_, source, behind, state_, staging_,
                [this] { coordinator_.SetActivity("copying the state", startup_timeout_); });
    }
  }
  holding_ = Holding::kJobState;
  state_.changing = false;
  state_.Announce(settings_, membership_.rank == 0);
  if (cold) {
    coordinator_.SetActivity("reporting its start", absl::InfiniteDuration());
    coordinator_.Rewind(Standing());
  }
  checkpointer_.Entered(membership_);
  coordinator_.UpdateStatus([this](v1::WorkerStatus& status) {
    status.set_settled_generation(membership_.generation.number());
  });
}

void Session::TakeFirstWeights() {
  const v1::Training& training = membership_.generation.training();
  if (!training.has_init_from()) return;
  v1::InitFrom from = training.init_from();
  from.set_path(ResolveUri(from.path(), job_.directory()));
  // With a workdir, a relative path names a file that travelled with the code, if there is one.
  std::error_code ignored;
  if (std::filesystem::exists(training.init_from().path(), ignored)) {
    from.set_path(training.init_from().path());
  }
  const auto set_activity = [this] {
    coordinator_.SetActivity("reading init_from", startup_timeout_);
  };
  set_activity();
  const std::vector<std::string> notes = InitFrom(from, settings_, state_, set_activity);
  coordinator_.Notify(v1::EVENT_KIND_RESTORE,
                      "init_from " + from.path() + ": " + absl::StrJoin(notes, "; "));
}

Votes Session::TakeStep() {
  const absl::Duration stall_before = checkpointer_.TakeStall();
  const absl::Time start = absl::Now();
  // A first step compiles, tunes and fills caches.
  coordinator_.SetActivity(std::format("taking step {}", state_.progress.step + 1),
                           trainer_ ? step_timeout_ : std::max(step_timeout_, startup_timeout_));
  const bool is_first = !trainer_;
  if (is_first)
    trainer_ =
        std::make_unique<Trainer>(settings_, device_, *group_, state_, staging_, workarounds_);
  Votes votes = checkpointer_.Vote();
  votes.regroup = coordinator_.Superseded();
  const StepResult result = trainer_->Step(votes, [this] { checkpointer_.AwaitCopy(); });

  const absl::Duration took = absl::Now() - start;
  const auto straggler = pace_.AddStep(took, result.pace);
  Record(result.metrics,
         TimeOf(result, stall_before + took, stall_before + checkpointer_.TakeStall()));
  // The last generation may have hosted more replicas. Doing this sooner would slow a recovery.
  if (is_first) device_.Trim();
  for (const std::string& name : result.nondeterministic) {
    coordinator_.Notify(v1::EVENT_KIND_SAME_BITS_ENDED,
                        "the operator " + name + " has no deterministic kernel");
  }
  if (straggler && membership_.rank == 0) {
    coordinator_.Notify(
        v1::EVENT_KIND_WARNING,
        std::format("worker {} is a straggler: it takes {:.1f} times as long as its peers",
                    membership_.generation.members(straggler->rank), straggler->factor));
  }
  // In float16 a skip now and then is how the loss scale is found.
  const int64_t skips = state_.progress.skipped_in_a_row;
  if (skips == 1 && membership_.rank == 0 && settings_.precision != Precision::kFloat16) {
    coordinator_.Notify(
        v1::EVENT_KIND_WARNING,
        std::format("skipped step {}: the loss or a gradient is not finite", state_.progress.step));
  }
  if (skips >= kMostSkipsInARow || (Finished() && skips == state_.progress.step && skips > 0)) {
    throw PermanentError(std::format(
        "the loss or a gradient was not finite in {} steps in a row, up to step {}. Try a lower "
        "learning rate, a warm-up or training.clip_grad_norm",
        skips, state_.progress.step));
  }
  return result.votes;
}

void Session::EvaluateIfDue() {
  if (!IsEvaluationDue(settings_, state_.progress, dataset_size_)) return;
  const auto set_activity = [this] { coordinator_.SetActivity("evaluating", step_timeout_); };
  set_activity();
  const Metrics metrics = Evaluate(settings_, device_, *group_, state_, set_activity);
  set_activity();
  state_.changing = true;
  for (const auto& [name, value] : metrics) state_.progress.metrics[name] = value;
  state_.progress.evaluated = true;
  const bool on_schedule = IsEvaluationScheduled(settings_, state_.progress, dataset_size_);
  state_.CallBack([&] { return state_.program().AfterEvaluation(metrics, on_schedule); });
  state_.changing = false;
  Record(metrics);
}

bool Session::Finished() const {
  return state_.progress.step >= TotalSteps(settings_, state_.progress, dataset_size_);
}

v1::Standing Session::Standing() const {
  v1::Standing standing;
  standing.set_step(state_.progress.step);
  standing.set_total_steps(TotalSteps(settings_, state_.progress, dataset_size_));
  standing.set_samples_per_second(pace_.steps_per_second() * settings_.global_batch);
  CopyMetrics(state_.progress.metrics, *standing.mutable_metrics());
  return standing;
}

void Session::Record(const Metrics& values, v1::Point point) {
  point.set_step(state_.progress.step);
  *point.mutable_time() = ToTimestamp(absl::Now());
  point.set_workers(membership_.size());
  CopyMetrics(values, *point.mutable_values());
  coordinator_.Record(std::move(point), Standing());
}

void Session::HandleOutOfMemory(const std::string& cause) {
  const int64_t step = state_.progress.step + 1;
  if (!trainer_ || state_.changing || !trainer_->has_waiting_replicas() ||
      std::exchange(workarounds_.parking, true)) {
    ReportBroken(v1::BREAK_KIND_OUT_OF_MEMORY,
                 std::format("step {} does not fit in memory ({})", step, cause.substr(0, 200)));
    return;
  }
  parking_since_size_ = membership_.size();
  coordinator_.Notify(
      v1::EVENT_KIND_WARNING,
      std::format("worker {} ran out of memory in step {}, and now parks its replicas' "
                  "activations in host memory. That is slower, and gives the same bits",
                  coordinator_.worker(), step));
  ReportBroken(v1::BREAK_KIND_RETRY, cause);
}

void Session::ReportBroken(v1::BreakKind kind, const std::string& cause) {
  membership_.cancellation->Cancel(cause);
  coordinator_.UpdateStatus([&](v1::WorkerStatus& status) {
    status.set_broken_generation(membership_.generation.number());
    status.set_break_kind(kind);
    status.set_break_cause(ValidUtf8(cause.substr(0, 1000)));
  });
}

void Session::DestroyGroup() {
  checkpointer_.AwaitCopy();
  // A worker that cannot get out of its group is killed.
  coordinator_.SetActivity("leaving its group", std::min(kDestroyGroupTimeout, step_timeout_));
  if (state_.changing) holding_ = Holding::kNothing;
  trainer_.reset();
  group_.reset();
  pace_ = {};
}

}  // namespace ballast
