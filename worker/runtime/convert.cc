#include "worker/runtime/convert.h"

#include "common/text.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

OptimizerSettings ToSettings(const v1::Optimizer& optimizer) {
  OptimizerSettings settings{.lr = optimizer.lr(),
                             .weight_decay = optimizer.weight_decay(),
                             .momentum = optimizer.momentum(),
                             .nesterov = optimizer.nesterov(),
                             .eps = optimizer.eps()};
  if (optimizer.kind() == v1::OPTIMIZER_KIND_PROGRAM) {
    settings.kind = OptimizerSettings::Kind::kProgram;
  } else if (optimizer.kind() != v1::OPTIMIZER_KIND_SGD) {
    settings.kind = optimizer.kind() == v1::OPTIMIZER_KIND_ADAM ? OptimizerSettings::Kind::kAdam
                                                                : OptimizerSettings::Kind::kAdamW;
    settings.beta1 = optimizer.betas(0);
    settings.beta2 = optimizer.betas(1);
  }
  for (const v1::ParameterGroup& group : optimizer.groups()) {
    settings.groups.push_back(
        {{group.match().begin(), group.match().end()},
         group.has_lr() ? group.lr() : optimizer.lr(),
         group.has_weight_decay() ? group.weight_decay() : optimizer.weight_decay()});
  }
  return settings;
}

ScheduleSettings ToSettings(const v1::Schedule& schedule) {
  using enum ScheduleSettings::Kind;
  static const std::map<v1::ScheduleKind, ScheduleSettings::Kind> kKinds = {
      {v1::SCHEDULE_KIND_CONSTANT, kConstant},
      {v1::SCHEDULE_KIND_LINEAR, kLinear},
      {v1::SCHEDULE_KIND_COSINE, kCosine},
      {v1::SCHEDULE_KIND_STEP, kStep}};
  return {kKinds.at(schedule.kind()), schedule.warmup_steps(), schedule.final_factor(),
          schedule.step_size(), schedule.gamma()};
}

}  // namespace

Settings ToSettings(const v1::Training& training) {
  static const std::map<v1::Precision, Precision> kPrecisions = {
      {v1::PRECISION_FLOAT32, Precision::kFloat32},
      {v1::PRECISION_FLOAT64, Precision::kFloat64},
      {v1::PRECISION_BFLOAT16, Precision::kBFloat16},
      {v1::PRECISION_FLOAT16, Precision::kFloat16}};
  Settings settings{.global_batch = training.global_batch(),
                    .replicas = training.replicas(),
                    .accumulation = training.accumulation(),
                    .batch_norm_group = training.batch_norm_group(),
                    .steps = training.steps(),
                    .epochs = training.epochs(),
                    .seed = static_cast<uint64_t>(training.seed()),
                    .shuffle = training.shuffle(),
                    .compute_threads = training.compute_threads(),
                    .loader_workers = training.loader_workers(),
                    .precision = kPrecisions.at(training.precision()),
                    .fast_reduction = training.reduction() == v1::REDUCTION_FAST,
                    .deterministic = training.deterministic(),
                    .numerics = std::max(training.numerics(), kFirstNumerics),
                    .optimizer = ToSettings(training.optimizer()),
                    .schedule = ToSettings(training.schedule()),
                    .eval_every_steps = training.eval_every_steps(),
                    .eval_every_epochs = training.eval_every_epochs()};
  if (training.has_clip_grad_norm()) settings.clip_grad_norm = training.clip_grad_norm();
  if (training.has_sharding()) {
    settings.sharding = IsSharded(training) ? Sharding::kOptimizer : Sharding::kNone;
  }
  settings.state_copies = StateCopies(training);
  settings.audit_every_steps = AuditInterval(training);
  if (training.on_loss_spike() == v1::LOSS_SPIKE_POLICY_SKIP)
    settings.on_loss_spike = LossSpikePolicy::kSkip;
  if (training.on_loss_spike() == v1::LOSS_SPIKE_POLICY_ROLLBACK)
    settings.on_loss_spike = LossSpikePolicy::kRollback;
  for (const v1::StepRange& each : training.skip_steps()) {
    settings.skip_steps.emplace_back(each.first(), each.last());
  }
  if (training.has_lr_scale()) settings.lr_scale = training.lr_scale();
  if (training.has_ema_decay()) settings.ema_decay = training.ema_decay();
  return settings;
}

v1::Progress ToProto(const Progress& progress, int64_t dataset_size) {
  v1::Progress proto;
  proto.set_step(progress.step);
  proto.set_position(progress.position);
  proto.set_dataset_size(dataset_size);
  proto.set_evaluated(progress.evaluated);
  proto.set_loss_scale(progress.loss_scale);
  proto.set_steps_at_scale(progress.steps_at_scale);
  proto.set_skipped_in_a_row(progress.skipped_in_a_row);
  proto.set_stopped(progress.stopped);
  proto.set_stream_epochs(progress.stream_epochs);
  proto.set_stream_epoch_step(progress.stream_epoch_step);
  proto.set_verified_step(progress.verified_step);
  proto.mutable_recent_losses()->Assign(progress.recent_losses.begin(),
                                        progress.recent_losses.end());
  proto.mutable_recent_norms()->Assign(progress.recent_norms.begin(), progress.recent_norms.end());
  proto.set_spikes_in_a_row(progress.spikes_in_a_row);
  proto.set_skipped_steps(progress.skipped_steps);
  proto.set_last_skipped_step(progress.last_skipped_step);
  CopyMetrics(progress.metrics, *proto.mutable_metrics());
  return proto;
}

Progress FromProto(const v1::Progress& progress) {
  return {progress.step(),
          progress.position(),
          progress.evaluated(),
          progress.loss_scale(),
          progress.steps_at_scale(),
          progress.skipped_in_a_row(),
          {progress.metrics().begin(), progress.metrics().end()},
          progress.stopped(),
          progress.stream_epochs(),
          progress.stream_epoch_step(),
          progress.verified_step(),
          {progress.recent_losses().begin(), progress.recent_losses().end()},
          {progress.recent_norms().begin(), progress.recent_norms().end()},
          progress.spikes_in_a_row(),
          progress.skipped_steps(),
          progress.last_skipped_step()};
}

void CopyMetrics(const Metrics& metrics, google::protobuf::Map<std::string, double>& out) {
  for (const auto& [name, value] : metrics) out[ValidUtf8(name)] = value;
}

v1::InitFrom ToProto(const WeightsSource& source) {
  v1::InitFrom from;
  from.set_path(source.path);
  from.mutable_allow_missing()->Assign(source.allow_missing.begin(), source.allow_missing.end());
  from.mutable_ignore()->Assign(source.ignore.begin(), source.ignore.end());
  from.mutable_rename()->insert(source.rename.begin(), source.rename.end());
  from.set_continue_training(source.continue_training);
  from.set_ema(source.ema);
  from.set_key(source.key);
  if (source.step) from.set_step(*source.step);
  return from;
}

WeightsSource FromProto(const v1::InitFrom& from) {
  return {.path = from.path(),
          .allow_missing = {from.allow_missing().begin(), from.allow_missing().end()},
          .ignore = {from.ignore().begin(), from.ignore().end()},
          .rename = {from.rename().begin(), from.rename().end()},
          .continue_training = from.continue_training(),
          .ema = from.ema(),
          .key = from.key(),
          .step = from.has_step() ? std::optional(from.step()) : std::nullopt};
}

v1::Standing ToProto(const JobProgress& progress) {
  v1::Standing proto;
  proto.set_step(progress.step);
  proto.set_total_steps(progress.total_steps);
  proto.set_samples_per_second(progress.samples_per_second);
  proto.set_skipped_steps(progress.skipped_steps);
  proto.set_last_skipped_step(progress.last_skipped_step);
  proto.set_verified_step(progress.verified_step);
  CopyMetrics(progress.metrics, *proto.mutable_metrics());
  return proto;
}

v1::StepTime ToProto(const StepTime& time) {
  v1::StepTime seconds;
  seconds.set_data(time.data);
  seconds.set_compute(time.compute);
  seconds.set_waiting(time.waiting);
  seconds.set_saving(time.saving);
  return seconds;
}

v1::Rollback ToProto(const Rollback& rollback) {
  using enum Rollback::Cause;
  static const std::map<Rollback::Cause, v1::RollbackCause> kCauses = {
      {kDifference, v1::ROLLBACK_CAUSE_DIFFERENCE},
      {kFaultySlot, v1::ROLLBACK_CAUSE_FAULTY_SLOT},
      {kLossSpike, v1::ROLLBACK_CAUSE_LOSS_SPIKE}};
  v1::Rollback proto;
  proto.set_cause(kCauses.at(rollback.cause));
  proto.set_step(rollback.step);
  proto.set_good_step(rollback.good_step);
  proto.mutable_faulty_workers()->Assign(rollback.faulty_workers.begin(),
                                         rollback.faulty_workers.end());
  return proto;
}

v1::EventKind ToProto(EventKind kind) {
  if (kind == EventKind::kRepair) return v1::EVENT_KIND_REPAIR;
  if (kind == EventKind::kRestore) return v1::EVENT_KIND_RESTORE;
  return kind == EventKind::kWarning ? v1::EVENT_KIND_WARNING : v1::EVENT_KIND_SAME_BITS_ENDED;
}

v1::BreakKind ToProto(BreakKind kind) {
  if (kind == BreakKind::kNeedsSharding) return v1::BREAK_KIND_NEEDS_SHARDING;
  if (kind == BreakKind::kRetry) return v1::BREAK_KIND_RETRY;
  return kind == BreakKind::kCollective ? v1::BREAK_KIND_COLLECTIVE : v1::BREAK_KIND_OUT_OF_MEMORY;
}

v1::ExitKind ToProto(ExitKind kind) {
  if (kind == ExitKind::kLeft) return v1::EXIT_KIND_LEFT;
  return kind == ExitKind::kPermanent ? v1::EXIT_KIND_PERMANENT : v1::EXIT_KIND_ERROR;
}

}  // namespace ballast
