#include "worker/engine/session/session.h"

#include <format>

#include "worker/engine/data/seeds.h"
#include "worker/engine/device/bytes.h"
#include "worker/engine/parallel/gather.h"
#include "worker/engine/train/loss_spikes.h"
#include "worker/engine/train/parameter_watch.h"
#include "worker/engine/train/predict.h"
#include "worker/engine/train/warm_up.h"

namespace ballast {
namespace {

// In float16 each skip halves the loss scale, so this is far more than finding a good one takes.
constexpr int64_t kMostSkipsInARow = 25;

void RefuseInsidePass() {
  if (GatherScope::active()) {
    throw PermanentError("backward and predict cannot be called from the function given to either");
  }
}

}  // namespace

Session::Session(const Device& device, Runtime& runtime, JobInfo job, TrackedModules& modules,
                 TrackedState& rest, Generators::Others generators)
    : device_(device),
      runtime_(runtime),
      job_(std::move(job)),
      generators_(device, std::move(generators)),
      state_(modules, rest, job_.settings),
      group_(
          device, runtime, job_,
          {.claim = [this] { return keeper_->ClaimAt(position()); },
           .survey = [this](const std::vector<Claim>& claims) { return keeper_->Survey(claims); },
           .settle = [this](const std::vector<Claim>& claims) { boundary_->Settle(claims); },
           .release = [this] { trainer_.reset(); }}),
      recovery_(device, runtime, group_, state_,
                [this](const std::string& name) { OnNondeterminism(name); }),
      reporter_(runtime, group_),
      auditor_(runtime, group_, state_.progress, job_),
      trace_(Trace::Open(runtime.worker())),
      nondeterminism_([this](const std::string& name) { OnNondeterminism(name); }) {}

void Session::SeedForModel() { generators_.Seed(SeedFor(settings().seed, Purpose::kModel)); }

void Session::SeedForCallback() {
  const bool evaluation = stage_.info && stage_.info->is_evaluation;
  generators_.Seed(SeedFor(settings().seed, Purpose::kCallback,
                           state_.progress.step + (evaluation ? 0 : 1), evaluation ? 1 : 0));
}

void Session::SetData(const Source& data) {
  data_ = &data;
  epochs_ = data.epochs();
  if (data.streams() != nullptr) {
    CheckFitsStreams(settings());
  } else if (epochs_.samples < 1) {
    throw PermanentError("the training data is empty");
  }
}

int64_t Session::total_steps() const { return TotalSteps(settings(), state_.progress, epochs_); }

void Session::Start(const LoopOptions& options) {
  options_ = options;
  state_.Refresh();
  if (state_.has_average() && state_.ParametersOf(kMainModule).empty()) {
    throw PermanentError("training.ema_decay averages the module that is tracked as `model`");
  }
  if (settings().sharding == Sharding::kOptimizer) {
    const std::string why = state_.WhyNotSharded();
    if (!why.empty()) throw PermanentError("training.sharding cannot be `optimizer`: " + why);
  }
  state_.ResetAverage();  // The program may have loaded weights since it tracked them.
  keeper_ = std::make_unique<StateKeeper>(
      state_, group_, device_, runtime_, job_,
      StateAdapter::Facts{epochs_, options.follows_evaluations, options.restartable});
  boundary_ = std::make_unique<Boundary>(state_, group_, *keeper_, runtime_, reporter_, job_,
                                         options.evaluations);
}

Position Session::position() const {
  const Progress& progress = state_.progress;
  return {(2 * progress.step) + (options_.evaluations && progress.evaluated ? 1 : 0),
          stage_.info ? stage_.calls : kBoundary};
}

double Session::lr_factor() const {
  return settings().lr_scale *
         ScheduleFactor(settings().schedule, state_.progress.step, total_steps());
}

void Session::OnNondeterminism(const std::string& name) {
  if (keeper_ == nullptr || outcome() || !nondeterministic_.insert(name).second) return;
  keeper_->NoteNondeterminism();
  runtime_.Notify(EventKind::kSameBitsEnded,
                  "the operator " + name + " has no deterministic kernel");
}

// Does what must be done before this worker leaves the job.
template <typename Action>
auto Session::Guarded(const Action& action) {
  if (failure_) throw std::runtime_error("the loop cannot go on after this error: " + *failure_);
  try {
    return action();
  } catch (const Abandoned&) {
    throw;
  } catch (const Dismissed&) {
    keeper_->checkpoints().FinishWriting();
    throw;
  } catch (const Orphaned&) {
    if (!stage_.info && keeper_->holds_job_state() && state_.holds_all()) {
      keeper_->checkpoints().SaveAlone();
    }
    throw;
  } catch (const std::exception& error) {
    failure_ = MessageOf(error);
    throw;
  }
}

// In a handler. Afterwards the worker is in no generation.
void Session::Recover() {
  // Nothing can mend the state in the middle of the user's loop.
  if (state_.changing && stage_.info && !options_.restartable) throw;
  recovery_.Handle(std::current_exception(),
                   {.step = state_.progress.step + 1,
                    .changing = state_.changing,
                    .has_waiting_replicas = trainer_ && trainer_->has_waiting_replicas(),
                    .auditing = std::exchange(auditor_.needs_more_memory, false)});
  keeper_->Interrupt();
  group_.Leave();
}

std::optional<StepInfo> Session::Next() {
  RefuseInsidePass();
  while (true) {
    try {
      const StepInfo info = Guarded([this] { return PassBoundary(); });
      return epochs_.streamed() && !info.is_evaluation ? ReadStreams() : info;
    } catch (const Abandoned&) {
      stage_ = {};
    } catch (const Dismissed&) {
      if (!outcome()) throw;
      group_.LeaveForGood();
      return std::nullopt;
    }
  }
}

StepInfo Session::PassBoundary() {
  EndStage();
  while (true) {
    try {
      // Its loaders must be done before the program goes on.
      if (group_.Acquire() == nullptr || boundary_->Pass([this] { StopLoading(); })) {
        return BeginStage();
      }
      keeper_->Interrupt();
      group_.Leave();
    } catch (const std::exception&) {
      Recover();
    }
  }
}

StepInfo Session::BeginStage() {
  const StepInfo info = boundary_->BeginStage();
  // A save copies the state beside a step's passes only if nothing can change it before those end.
  if (!options_.restartable || info.is_evaluation) keeper_->checkpoints().AwaitCopy();
  if (!options_.restartable)
    generators_.Seed(SeedFor(settings().seed, Purpose::kStep, info.number));
  if (info.number == 0) TraceState();
  stage_ = {.info = info};
  reporter_.Begin(keeper_->checkpoints().TakeStall());
  if (settings().precision == Precision::kFloat16 && !info.is_evaluation) {
    reporter_.Set("loss_scale", LossScale(settings(), state_.progress));
  }
  SetActivity();
  return info;
}

void Session::SetActivity(bool has_compiled) {
  const bool evaluation = stage_.info && stage_.info->is_evaluation;
  // A first step tunes and fills caches.
  const bool slow = has_compiled || (!evaluation && trainer_ == nullptr);
  runtime_.SetActivity(
      evaluation ? "evaluating" : std::format("taking step {}", state_.progress.step + 1),
      slow ? std::max(job_.step_seconds, job_.startup_seconds) : job_.step_seconds);
}

void Session::SetCompiling(bool compiling) {
  if (!stage_.info) {
    // The coordinator times start-up, and nothing times what follows the training.
    if (keeper_ == nullptr) runtime_.SetActivity(compiling ? "compiling" : "starting", kForever);
  } else if (compiling) {
    runtime_.SetActivity("compiling", std::max(job_.step_seconds, job_.startup_seconds));
  } else {
    SetActivity(/*has_compiled=*/true);
  }
}

void Session::EndStage() {
  if (!stage_.info) return;
  UpdateAverage();
  const Stage stage = std::exchange(stage_, {});
  Progress& progress = state_.progress;
  progress.stopped = progress.stopped || stage.stop;
  if (stage.info && stage.info->is_evaluation) {
    progress.evaluated = true;
    reporter_.EndEvaluation(progress, total_steps());
  } else if (stage.stop && stage.calls == stage.own_calls) {
    runtime_.Record(reporter_.Summarize(progress, total_steps()), {}, std::nullopt);
  } else {
    EndStep(stage);
  }
}

void Session::EndStep(const Stage& stage) {
  Progress& progress = state_.progress;
  if (stage.info) Consume(*stage.info, epochs_, progress);
  if (Streams* streams = data_->streams()) streams->Advance();
  if (stage.level) RememberStep(settings(), stage.level->first, stage.level->second, progress);
  Advance(settings(), stage.finite, progress);
  if (stage.skipped) {
    ++progress.skipped_steps;
    progress.last_skipped_step = progress.step;
  }
  if (stage.audited && stage.backward_calls > 0) progress.verified_step = progress.step;
  if (!stage.spike.empty()) {
    ++progress.spikes_in_a_row;
    reporter_.Warn(std::format("skipped step {}: {}", progress.step, stage.spike));
  }
  TraceState();
  if (!options_.evaluations) {
    progress.evaluated = stage.predicted;
    for (const auto& [name, value] : reporter_.metrics()) {
      progress.fresh.push_back(name);
      if (name.starts_with("eval_")) progress.evaluated = true;
    }
    if (stage.info && stage.info->evaluation_is_due && !progress.evaluated) {
      reporter_.WarnOnce("evaluation",
                         std::format("the job asks for an evaluation in step {}, and the "
                                     "loop made none. Call predict if `step.should_evaluate`",
                                     progress.step));
    }
  }
  reporter_.EndStep(progress, total_steps(), keeper_->checkpoints().TakeStall());
  boundary_->EndStep();
  const int64_t skips = progress.skipped_in_a_row;
  if (skips >= kMostSkipsInARow || (skips > 0 && skips == total_steps())) {
    throw PermanentError(std::format(
        "the loss or a gradient was not finite in {} steps in a row, up to step {}. Try a lower "
        "training.lr_scale, a warm-up or training.clip_grad_norm",
        skips, progress.step));
  }
}

void Session::Attempt(const std::function<void()>& work) {
  if (!options_.restartable) {
    work();
    return;
  }
  try {
    work();
    return;
  } catch (const Abandoned&) {
    stage_ = {};
  } catch (const std::exception&) {
    if (failure_) throw;
    // It came from the loop's own work, which may have been half way through an update.
    state_.changing = true;
    Recover();
    stage_ = {};
  }
}

// A worker that gives up a stage takes the state of one that is ahead. Shards cannot be had that
// way, so it may then do so only if it can make the stage again from the start.
bool Session::CanRestartStage(const CallHeader& header) const {
  return options_.restartable &&
         (!is_sharded() || state_.changing ||
          (stage_.calls == stage_.own_calls && header.kind != CallHeader::Kind::kExchange));
}

template <typename Action>
auto Session::Call(CallHeader header, const Action& action) {
  RefuseInsidePass();
  header.step = state_.progress.step;
  header.calls = stage_.calls;
  states_matched_ = false;
  return Guarded([&] {
    for (bool differ = false;;) {
      try {
        if (std::exchange(differ, false)) Reconcile();
        Group& group = *group_.Acquire();
        const double waited = group.seconds_waited();
        // The back end's own sum follows the workers, so a call that is made again differs.
        if (group_.is_detour() && settings().fast_reduction) keeper_->NoteNondeterminism();
        SetActivity();
        state_.Refresh();
        header.signature = SignatureOf(state_.model());
        if (!options_.restartable || is_sharded()) {
          CheckHeaderSoon(header, group, group_.current_ranks());
        }
        auto result = action(group);
        reporter_.AddWaiting(group.seconds_waited() - waited);
        ++stage_.calls;
        return result;
      } catch (const ParametersDiffer&) {
        differ = true;
      } catch (const ShardsLost& lost) {
        // A checkpoint cannot be restored in the middle of the user's loop.
        if (!options_.restartable) throw Orphaned(lost.what());
        state_.changing = true;
        throw Abandoned();
      } catch (const std::exception&) {
        Recover();
        if (CanRestartStage(header)) throw Abandoned();
      }
    }
  });
}

// A call that needs the holders of all shards, so that those behind cannot make it by themselves.
// No worker goes on until all have the result. So after a fault, either those still here all have
// it, or none has gone on and all can exchange again.
void Session::Exchange(int64_t subject, const std::function<void(Group&)>& exchange) {
  if (!stage_.info)
    throw PermanentError("with sharding, update the model inside a step of the loop");
  bool has_result = false;
  Call({.kind = CallHeader::Kind::kExchange, .samples = subject}, [&](Group& group) {
    if (std::ranges::count(group.GatherEqual(has_result ? "1" : "0")(), "0") > 0) {
      has_result = false;
      exchange(group);
      group.Confirm();
      has_result = true;
    }
    return group.GatherEqual("all have it")();
  });
}

// It is a call like any other, so a fault in it is dealt with in the same way.
StepInfo Session::ReadStreams() {
  Streams& streams = *data_->streams();
  const std::vector<std::string> reports =
      Call({.kind = CallHeader::Kind::kRead}, [&](Group& group) {
        const Range hosted = LayoutOf(settings(), group).hosted();
        const auto start = std::chrono::steady_clock::now();
        const std::string mine = streams.Read(
            MicroBatchOf(settings(), state_.progress, epochs_, static_cast<int>(hosted.begin), 0),
            static_cast<int>(hosted.end));
        reporter_.AddData(
            std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
        return group.GatherBytes(mine);
      });
  stage_.own_calls = stage_.calls;
  const StreamStep read = Guarded([&] { return streams.Merge(reports); });
  return stage_.info.emplace(
      StepInfoOf(settings(), state_.progress, epochs_, /*is_evaluation=*/false, read));
}

std::string Session::FromMain(const std::string& mine) {
  if (!stage_.info) return mine;
  const auto broadcast = [&](const std::string& value) {
    return Call({.kind = CallHeader::Kind::kBroadcast}, [&](Group& group) {
      const std::vector<std::string> all = group.GatherBytes((is_main() ? "1" : "0") + value);
      return std::ranges::max_element(all, {}, [](const std::string& each) { return each[0]; })
          ->substr(1);
    });
  };
  // After a fault, some may have made the first call without the main worker. The second mends
  // that.
  return broadcast(broadcast(mine));
}

BackwardResult Session::Backward(const LossFunction& loss, const std::string& name) {
  if (!stage_.info) throw PermanentError("backward was called on a step that is over");
  // Votes would not outlive a fault in the calls that sharding adds.
  const bool carries_votes = options_.uniform && !is_sharded();
  Trainer::Call call{.index = stage_.backward_calls,
                     .accept = [this](double loss, double norm) { return Accept(loss, norm); },
                     .auditor = &auditor_,
                     .trace = trace_ != nullptr && trace_->Covers(state_.progress.step + 1)
                                  ? trace_.get()
                                  : nullptr,
                     .inspect = !options_.restartable,
                     .votes = carries_votes ? boundary_->VoteDuring(*stage_.info) : Votes(),
                     .before_change = [this] { keeper_->checkpoints().AwaitCopy(); }};
  BackwardResult result = Call({.kind = CallHeader::Kind::kBackward}, [&](Group& group) {
    if (is_sharded()) {
      call.holders = keeper_->shards().HoldersAmong(group_.current_ranks(),
                                                    TensorsOf(state_.model().parameters));
    }
    call.kernels = kernels();
    call.compare = !states_matched_;
    if (trainer_ != nullptr) return trainer_->Backward(loss, call);
    auditor_.BeginGroup(total_steps());
    trainer_ = std::make_unique<Trainer>(settings(), device_, group, state_, generators_, *data_,
                                         recovery_.workarounds());
    BackwardResult first = trainer_->Backward(loss, call);
    // The last group may have hosted more replicas. Trimming sooner would slow a recovery.
    device_.Trim();
    return first;
  });
  generators_.Seed(
      SeedFor(settings().seed, Purpose::kUpdate, state_.progress.step, stage_.backward_calls++));
  stage_.finite = stage_.finite && result.finite;
  stage_.skipped = stage_.skipped || result.skipped;
  stage_.audited = stage_.audited && result.audited;
  stage_.applied = stage_.applied || result.applied;
  if (carries_votes) boundary_->TakeVotes(result.votes);
  reporter_.AddBackward(result, name, state_.progress.step + 1);
  return result;
}

std::vector<std::string> Session::Predict(const Source& source, const PredictFunction& predict) {
  const auto run = [&](Group& group, std::function<void()> on_progress) {
    Workarounds workarounds = recovery_.workarounds();
    // Outside the loop nothing would try again.
    if (!stage_.info) workarounds.relaxed_determinism = true;
    // An evaluation stage draws the same numbers for each of its sets.
    const Prediction prediction{.settings = settings(),
                                .device = device_,
                                .group = group,
                                .state = state_,
                                .generators = generators_,
                                .workarounds = workarounds,
                                .call = options_.evaluations ? 0 : stage_.calls,
                                .epoch = stage_.info ? stage_.info->epoch : 0,
                                .kernels = stage_.info && !states_matched_ ? kernels() : 0,
                                .on_progress = std::move(on_progress)};
    std::vector<std::string> results = prediction.Run(source, predict);
    generators_.Seed(prediction.SeedAt(source.size()));
    return results;
  };
  if (!stage_.info) {
    RefuseInsidePass();
    state_.Refresh();
    return run(*device_.Connect({}), [] {});
  }
  stage_.predicted = true;
  return Call({.kind = CallHeader::Kind::kPredict, .samples = source.size()}, [&](Group& group) {
    return run(group, [this] { runtime_.SetActivity("evaluating", job_.step_seconds); });
  });
}

MetricSums Session::Evaluate(const Source& source, const LossFunction& loss) {
  const std::vector<std::string> batches = Predict(source, [&](const Inputs& inputs) {
    MetricCollector collector(1);
    collector.Add(0, loss.forward(inputs, 0), inputs.samples);
    return Encode(collector.Read(group_.current())[0]);
  });
  MetricSums total;
  for (const MetricSums& each : DecodeEach<MetricSums>(batches)) total += each;
  return total;
}

void Session::Rehearse(const Source& source, const PredictFunction& forward) {
  RefuseInsidePass();
  state_.Refresh();
  Settings here = settings();
  here.loader_workers = 0;
  Loader loader(source, here, here.shuffle, device_);
  const Inputs inputs = loader.Take(MicroBatchOf(here, state_.progress, source.epochs(), 0, 0));
  generators_.Seed(SeedFor(here.seed, Purpose::kModel, state_.progress.step + 1, stage_.calls));
  Replicas replica(state_.model(), state_.modules(), 1);
  const GatherScope by_itself(nullptr);
  const AutocastScope autocast(device_.id(), here.precision);
  replica.BeginTurn(0);
  forward(CopyTo(device_, inputs));
}

void Session::WarmUp(const LossFunction& loss) {
  RefuseInsidePass();
  state_.Refresh();
  ballast::WarmUp(settings(), device_, state_, generators_, *data_, loss);
}

void Session::Log(const std::string& name, double value) {
  CheckMetricName(name);
  if (!stage_.info) throw PermanentError("log was called on a step that is over");
  if (GatherScope::active()) {
    throw PermanentError("log cannot be called for a micro-batch. Return a Loss with `metrics`");
  }
  reporter_.Set(name, value);
}

}  // namespace ballast
