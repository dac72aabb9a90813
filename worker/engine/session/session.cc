#include "worker/engine/session/session.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <format>
#include <future>
#include <thread>

#include "worker/engine/session/init_from.h"
#include "worker/engine/session/rendezvous_store.h"
#include "worker/engine/train/bytes.h"
#include "worker/engine/train/evaluator.h"
#include "worker/engine/train/pass_scope.h"
#include "worker/engine/train/state_copy.h"

namespace ballast {
namespace {

// In float16 each skip halves the loss scale, so this is far more than finding a good one takes.
constexpr int64_t kMostSkipsInARow = 25;
constexpr double kDestroyGroupSeconds = 30;
constexpr double kLongestCollectiveSeconds = 240 * 3600;

using Seconds = std::chrono::duration<double>;

// What cuBLAS, cuDNN and the driver allocate for themselves fails with no type of its own.
bool IsOutOfMemory(const std::exception& error, const Device& device) {
  const std::string message = MessageOf(error);
  // Later lines may be a traceback, which quotes the program.
  const auto says = [headline = message.substr(0, message.find('\n'))](const char* text) {
    return headline.find(text) != std::string::npos;
  };
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         says("_STATUS_ALLOC_FAILED") || says("CUDA error: out of memory") ||
         (says("unable to find an engine") && device.HasRunOutOfMemory());
}

StepTime TimeOf(const StepResult& result, double whole, double saving) {
  return {.data = result.data_seconds,
          .compute = std::max(0.0, whole - saving - result.data_seconds - result.waiting_seconds),
          .waiting = result.waiting_seconds,
          .saving = saving};
}

}  // namespace

Session::Session(Program& program, const Device& device, Runtime& runtime, JobInfo job)
    : device_(device),
      runtime_(runtime),
      job_(std::move(job)),
      dataset_size_(program.training_data().size()),
      settings_(job_.settings),
      state_(program, settings_, device),
      adapter_(state_, settings_, device),
      checkpoints_(runtime.Start(adapter_, *this)) {}

void Session::Run() {
  try {
    while (true) {
      if (!ran_out_of_memory_ && !device_.HasRunOutOfMemory()) {
        ServeGeneration();
        continue;
      }
      // Short of memory, cuDNN takes another algorithm, and its thread remembers that choice.
      std::async(std::launch::async, [this] {
        at::init_num_threads();
        ServeGeneration();
      }).get();
    }
  } catch (const Dismissed&) {
    checkpoints_->FinishWriting();
    if (outcome_) DestroyLastGroup();
    throw;
  } catch (const Orphaned&) {
    if (holding_ == Holding::kJobState) checkpoints_->SaveAlone();
    throw;
  } catch (const PermanentError&) {
    runtime_.Close();  // The metrics up to the failure are worth having.
    throw;
  }
}

std::vector<std::string> Session::Gather(const std::string& mine) {
  return group_->GatherBytes(mine);
}

void Session::CopyFirstWorkersState() {
  state_.changing = generation_.rank != 0;
  CopyFrom(0, /*receive=*/generation_.rank != 0);
  state_.changing = false;
}

bool Session::deterministic() const { return settings_.deterministic && !met_nondeterminism_; }

void Session::ServeGeneration() {
  runtime_.SetActivity("waiting for a generation", kForever);
  generation_ = runtime_.EnterNextGeneration();
  settings_ = generation_.settings;
  if (generation_.size() > offloading_since_size_) workarounds_.offloading = false;
  // For evaluation, the optimizer and callbacks. Each replica has its own.
  const NondeterminismWatch watch([this](const std::string& name) { EndSameBitsFor(name); });
  try {
    Connect();
    AgreeOnState();
    Train();
  } catch (const GroupBroken& error) {
    runtime_.ReportBroken(BreakKind::kCollective, error.what());
  } catch (const ProgramError& error) {
    if (generation_.cancellation->cancelled()) {
      // If it was more than the echo of a broken group, it will come again.
      runtime_.ReportBroken(BreakKind::kCollective, error.what());
    } else if (!Recover(error)) {
      throw;
    }
  } catch (const c10::Error& error) {
    if (!Recover(error)) throw;
  } catch (const PermanentError& error) {
    if (!Recover(error)) throw;
  }
  DestroyGroup();
}

bool Session::Recover(const std::exception& error) {
  const std::string cause = MessageOf(error);
  const std::optional<std::string> nondeterministic = NondeterministicOperator(cause);
  if (IsOutOfMemory(error, device_)) {
    HandleOutOfMemory(cause);
  } else if (SingleRows::IsRefusal(error) && !std::exchange(workarounds_.single_rows, true)) {
    runtime_.ReportBroken(BreakKind::kRetry, cause);
  } else if (nondeterministic && !state_.changing &&
             !std::exchange(workarounds_.relaxed_determinism, true)) {
    EndSameBitsFor(*nondeterministic);
    runtime_.ReportBroken(BreakKind::kRetry, cause);
  } else if (group_ != nullptr && group_->AwaitNewsOfAbort()) {
    runtime_.ReportBroken(BreakKind::kCollective, cause);
  } else {
    return false;
  }
  return true;
}

void Session::EndSameBitsFor(const std::string& nondeterministic_operator) {
  met_nondeterminism_ = true;
  runtime_.Notify(EventKind::kSameBitsEnded,
                  "the operator " + nondeterministic_operator + " has no deterministic kernel");
}

void Session::Train() {
  const bool stopped_before = state_.progress.stopped;
  // Its peers may not have been asked to stop. They learn of it when all next agree on the state.
  const auto spread_stop = [&] {
    if (state_.progress.stopped == stopped_before) return false;
    runtime_.ReportBroken(BreakKind::kRetry, "the program asked to stop");
    return true;
  };
  const auto trains = [this] { return !Finished() && !generation_.suspended; };
  // One that only saves does not evaluate, which may be what has failed.
  if (!generation_.suspended) EvaluateIfDue();
  if (spread_stop()) return;
  if (trains()) checkpoints_->ActOn({});
  while (trains()) {
    const Votes votes = TakeStep();
    if (spread_stop()) return;
    EvaluateIfDue();
    if (spread_stop()) return;
    if (!Finished()) checkpoints_->ActOn(votes);
    if (votes.regroup) return;
  }
  const bool finished = Finished() && !IsEvaluationDue(settings_, state_.progress, dataset_size_);
  if (finished) {
    trainer_.reset();  // Its loaders must be done before the program goes on.
    outcome_ = {state_.progress.step, state_.progress.metrics, checkpoints_->UriNow()};
    state_.replicas().evaluator().LoadBuffers(state_.weights().buffers);
  }
  checkpoints_->SaveAndWait(finished);
}

void Session::Connect() {
  // Its peers may be in the middle of a step or an evaluation, so this can take as long as those.
  runtime_.SetActivity("connecting to its peers", job_.startup_seconds);
  const Seconds last_resort(
      std::min(2 * (job_.startup_seconds + job_.step_seconds), kLongestCollectiveSeconds));
  group_ = device_.Connect({.rank = generation_.rank,
                            .size = generation_.size(),
                            .store = NewRendezvousStore(runtime_.OpenRendezvous()),
                            .address = job_.address,
                            .timeout = std::chrono::ceil<std::chrono::milliseconds>(last_resort),
                            .cancellation = generation_.cancellation});
}

void Session::AgreeOnState() {
  struct Claim {
    // Orders what the workers hold. Survivors of a loss may be a step or an evaluation apart.
    int64_t version;
    int64_t dataset_size;
    uint64_t shape;
    // The step at which its program asked to stop, or -1.
    int64_t stopped_at;
  };
  constexpr int64_t kJobStateVersion = 2;
  const Progress& progress = state_.progress;
  Claim mine{static_cast<int64_t>(holding_), dataset_size_, ShapeOf(state_), -1};
  if (holding_ == Holding::kJobState) {
    mine.version += (2 * progress.step) + (progress.evaluated ? 1 : 0);
    if (progress.stopped) mine.stopped_at = progress.step;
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
  if (!cold || !checkpoints_->RestoreNewest()) {
    if (best->version == 0) throw Orphaned("no worker has a whole state, so all must start afresh");
    if (cold && !behind) TakeFirstWeights();
    if (!behind) holding_ = Holding::kJobState;
    if (group_->size() > 1 &&
        (cold || std::ranges::min(claims, {}, &Claim::version).version < best->version)) {
      CopyFrom(source, behind);
    }
  }
  if (std::ranges::count(claims, progress.step, &Claim::stopped_at) > 0) {
    state_.progress.stopped = true;
    // Those that had not heard of it have reported another length.
    if (!cold) runtime_.Record(CurrentProgress(), {}, std::nullopt);
  }
  holding_ = Holding::kJobState;
  state_.changing = false;
  state_.Announce(settings_, generation_.rank == 0);
  if (cold) {
    runtime_.SetActivity("reporting its start", kForever);
    runtime_.Rewind(CurrentProgress());
  }
  checkpoints_->Entered();
  runtime_.ReportSettled();
}

void Session::CopyFrom(int source, bool receive) {
  CopyState(*group_, source, receive, state_,
            [this] { runtime_.SetActivity("copying the state", job_.startup_seconds); });
}

void Session::TakeFirstWeights() {
  const std::unique_ptr<WeightsFile> file = runtime_.OpenInitFrom();
  if (file == nullptr) return;
  InitFrom(*file, settings_, state_,
           [this] { runtime_.SetActivity("reading init_from", job_.startup_seconds); });
  runtime_.Notify(EventKind::kRestore,
                  "init_from " + file->source().path + ": " + c10::Join("; ", file->notes()));
}

Votes Session::TakeStep() {
  const double stall_before = checkpoints_->TakeStall();
  const auto start = std::chrono::steady_clock::now();
  // A first step compiles, tunes and fills caches.
  runtime_.SetActivity(
      std::format("taking step {}", state_.progress.step + 1),
      trainer_ ? job_.step_seconds : std::max(job_.step_seconds, job_.startup_seconds));
  const bool is_first = !trainer_;
  if (is_first)
    trainer_ = std::make_unique<Trainer>(settings_, device_, *group_, state_, workarounds_);
  const Progress next{.step = state_.progress.step + 1,
                      .position = state_.progress.position + settings_.global_batch};
  Votes votes = checkpoints_->Vote(IsEvaluationScheduled(settings_, next, dataset_size_));
  votes.regroup = runtime_.Superseded();
  const StepResult result = trainer_->Step(votes, [this] { checkpoints_->AwaitCopy(); });

  const double took = Seconds(std::chrono::steady_clock::now() - start).count();
  const auto straggler = pace_.AddStep(took, result.pace);
  runtime_.Record(CurrentProgress(), result.metrics,
                  TimeOf(result, stall_before + took, stall_before + checkpoints_->TakeStall()));
  // The last generation may have hosted more replicas. Doing this sooner would slow a recovery.
  if (is_first) device_.Trim();
  for (const std::string& name : result.nondeterministic) EndSameBitsFor(name);
  step_metrics_ = result.metrics;
  if (straggler && generation_.rank == 0) {
    runtime_.Notify(
        EventKind::kWarning,
        std::format("worker {} is a straggler: it takes {:.1f} times as long as its peers",
                    generation_.members[straggler->rank], straggler->factor));
  }
  // In float16 a skip now and then is how the loss scale is found.
  const int64_t skips = state_.progress.skipped_in_a_row;
  if (skips == 1 && generation_.rank == 0 && settings_.precision != Precision::kFloat16) {
    runtime_.Notify(
        EventKind::kWarning,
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
  const auto set_activity = [this] { runtime_.SetActivity("evaluating", job_.step_seconds); };
  set_activity();
  auto [metrics, clashes] = [&] {
    const DeterminismScope determinism(settings_, workarounds_.relaxed_determinism);
    return Evaluate(settings_, device_, *group_, state_, set_activity);
  }();
  set_activity();
  for (const auto& [name, value] : metrics) {
    if (step_metrics_.contains(name)) clashes.push_back(name);
  }
  // Not refused: the first evaluation may come at the very end of the run.
  if (!clashes.empty() && generation_.rank == 0 && !std::exchange(told_of_names_, true)) {
    runtime_.Notify(EventKind::kWarning, "two metrics are named " + clashes[0] +
                                             ", so only one is recorded. Rename the program's");
  }
  state_.changing = true;
  for (const auto& [name, value] : metrics) state_.progress.metrics[name] = value;
  state_.progress.evaluated = true;
  const bool on_schedule = IsEvaluationScheduled(settings_, state_.progress, dataset_size_);
  state_.CallBack([&] { return state_.program().AfterEvaluation(metrics, on_schedule); });
  state_.changing = false;
  runtime_.Record(CurrentProgress(), metrics, std::nullopt);
}

bool Session::Finished() const {
  return state_.progress.step >= TotalSteps(settings_, state_.progress, dataset_size_);
}

JobProgress Session::CurrentProgress() const {
  return {.step = state_.progress.step,
          .total_steps = TotalSteps(settings_, state_.progress, dataset_size_),
          .samples_per_second = pace_.steps_per_second() * settings_.global_batch,
          .metrics = state_.progress.metrics};
}

void Session::HandleOutOfMemory(const std::string& cause) {
  ran_out_of_memory_ = true;
  const int64_t step = state_.progress.step + 1;
  if (!trainer_ || state_.changing || !trainer_->has_waiting_replicas() ||
      std::exchange(workarounds_.offloading, true)) {
    runtime_.ReportBroken(
        BreakKind::kOutOfMemory,
        std::format("step {} does not fit in memory ({})", step, cause.substr(0, 200)));
    return;
  }
  offloading_since_size_ = generation_.size();
  runtime_.Notify(EventKind::kWarning,
                  std::format("worker {} ran out of memory in step {}, and now parks its replicas' "
                              "activations in host memory. That is slower, and gives the same bits",
                              runtime_.worker(), step));
  runtime_.ReportBroken(BreakKind::kRetry, cause);
}

// The coordinator no longer times this worker, because the rest of its program may take any time.
void Session::DestroyLastGroup() {
  trainer_.reset();
  std::promise<void> destroyed;
  const std::future<void> done = destroyed.get_future();
  std::thread([group = std::move(group_), destroyed = std::move(destroyed)]() mutable {
    group.reset();
    destroyed.set_value();
  }).detach();
  if (done.wait_for(Seconds(kDestroyGroupSeconds)) == std::future_status::timeout) {
    throw std::runtime_error("it hung while leaving its group");
  }
}

void Session::DestroyGroup() {
  checkpoints_->AwaitCopy();
  // A worker that cannot get out of its group is killed.
  runtime_.SetActivity("leaving its group", std::min(kDestroyGroupSeconds, job_.step_seconds));
  if (state_.changing) holding_ = Holding::kNothing;
  adapter_.AbandonLoad();
  trainer_.reset();
  group_.reset();
  pace_ = {};
}

}  // namespace ballast
