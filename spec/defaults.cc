#include "spec/defaults.h"

#include <algorithm>
#include <cstdint>

namespace ballast {
namespace {

void FillOptimizer(v1::Optimizer& optimizer) {
  if (optimizer.kind() == v1::OPTIMIZER_KIND_PROGRAM) return;
  if (!optimizer.has_weight_decay()) {
    optimizer.set_weight_decay(optimizer.kind() == v1::OPTIMIZER_KIND_ADAMW ? 0.01 : 0);
  }
  if (!optimizer.has_kind() || optimizer.kind() == v1::OPTIMIZER_KIND_SGD) return;
  if (!optimizer.has_lr()) optimizer.set_lr(1e-3);
  if (!optimizer.has_eps()) optimizer.set_eps(1e-8);
  if (optimizer.betas().empty()) {
    optimizer.add_betas(0.9);
    optimizer.add_betas(0.999);
  }
}

void FillSchedule(v1::Schedule& schedule) {
  if (!schedule.has_kind()) schedule.set_kind(v1::SCHEDULE_KIND_CONSTANT);
  if (schedule.kind() == v1::SCHEDULE_KIND_STEP && !schedule.has_gamma()) schedule.set_gamma(0.1);
}

// Removes from `base` what a merge would otherwise mix with the fields of `winner`.
void ClearOverridden(const v1::Training& winner, v1::Training& base) {
  const v1::Optimizer& optimizer = winner.optimizer();
  if (optimizer.has_kind() && base.optimizer().has_kind() &&
      optimizer.kind() != base.optimizer().kind()) {
    base.clear_optimizer();
  }
  if (winner.has_init_from()) base.clear_init_from();
  if (!winner.skip_steps().empty()) base.clear_skip_steps();
  if (!optimizer.betas().empty()) base.mutable_optimizer()->clear_betas();
  if (!optimizer.groups().empty()) base.mutable_optimizer()->clear_groups();
  if (winner.schedule().has_kind() && winner.schedule().kind() != base.schedule().kind()) {
    base.clear_schedule();
  }
}

}  // namespace

int MinWorkers(const v1::JobSpec& spec) {
  return spec.workers().has_min() ? spec.workers().min() : 1;
}

int MaxWorkers(const v1::JobSpec& spec) {
  return spec.workers().has_max() ? spec.workers().max() : MinWorkers(spec);
}

int MaxRestarts(const v1::JobSpec& spec) {
  return spec.has_max_restarts() ? spec.max_restarts() : 3;
}

int CheckpointsToKeep(const v1::CheckpointPolicy& policy) {
  return policy.has_keep() ? policy.keep() : 3;
}

absl::Duration StartupTimeout(const v1::JobSpec& spec) {
  const v1::Timeouts& timeouts = spec.timeouts();
  return absl::Seconds(timeouts.has_startup_seconds() ? timeouts.startup_seconds() : 1800);
}

absl::Duration StepTimeout(const v1::JobSpec& spec) {
  const v1::Timeouts& timeouts = spec.timeouts();
  return absl::Seconds(timeouts.has_step_seconds() ? timeouts.step_seconds() : 300);
}

absl::Duration SaveTimeout(const v1::JobSpec& spec) {
  const v1::Timeouts& timeouts = spec.timeouts();
  return absl::Seconds(timeouts.has_save_seconds() ? timeouts.save_seconds() : 900);
}

absl::Duration StopTimeout(const v1::JobSpec& spec) {
  const v1::Timeouts& timeouts = spec.timeouts();
  return absl::Seconds(timeouts.has_stop_seconds() ? timeouts.stop_seconds() : 30);
}

bool IsPlainScript(const v1::JobSpec& spec) {
  return spec.launch() == v1::LAUNCH_TORCHRUN || spec.launch() == v1::LAUNCH_PER_NODE;
}

bool IsSharded(const v1::Training& training) {
  return training.sharding() == v1::SHARDING_OPTIMIZER;
}

int StateCopies(const v1::Training& training) {
  return training.has_state_copies() ? training.state_copies() : 2;
}

int64_t AuditInterval(const v1::Training& training) {
  // Without deterministic kernels, a replica that is computed again is expected to differ.
  if (!training.deterministic()) return 0;
  return training.has_audit_every_steps() ? training.audit_every_steps() : 200;
}

bool ShardingKeepsTheBits(const v1::Training& training) {
  return training.numerics() != kFirstNumerics ||
         (!training.has_clip_grad_norm() &&
          training.optimizer().kind() != v1::OPTIMIZER_KIND_PROGRAM);
}

v1::Best BestOf(const v1::KeepBest& policy) {
  if (policy.has_best()) return policy.best();
  if (policy.metric().ends_with("loss")) return v1::BEST_LOWEST;
  const bool is_accuracy =
      policy.metric().ends_with("accuracy") || policy.metric().ends_with("acc");
  return is_accuracy ? v1::BEST_HIGHEST : v1::BEST_UNSPECIFIED;
}

v1::Training ResolveTraining(const v1::Training& spec, v1::Training program, int default_replicas,
                             int default_numerics) {
  const bool own_optimizer = program.optimizer().kind() == v1::OPTIMIZER_KIND_PROGRAM;
  ClearOverridden(spec, program);
  program.MergeFrom(spec);

  v1::Training training;
  training.set_replicas(default_replicas);
  training.set_numerics(default_numerics);
  training.set_accumulation(1);
  training.set_seed(0);
  training.set_shuffle(true);
  training.set_compute_threads(1);
  training.set_loader_workers(1);
  training.set_precision(v1::PRECISION_FLOAT32);
  training.set_reduction(v1::REDUCTION_EXACT);
  training.set_deterministic(true);
  training.set_on_out_of_memory(v1::OUT_OF_MEMORY_POLICY_FAIL);
  training.MergeFrom(program);
  if (training.has_replica_batch()) {
    // Out of range it stays so, for validation to refuse.
    training.set_global_batch(static_cast<int32_t>(std::clamp<int64_t>(
        int64_t{training.replica_batch()} * training.replicas(), 0, INT32_MAX)));
  }
  if (own_optimizer) {
    training.clear_optimizer();
    training.mutable_optimizer()->set_kind(v1::OPTIMIZER_KIND_PROGRAM);
  }
  FillOptimizer(*training.mutable_optimizer());
  FillSchedule(*training.mutable_schedule());
  return training;
}

v1::CheckpointPolicy ResolvePolicy(const v1::CheckpointPolicy& spec, v1::CheckpointPolicy program) {
  if (spec.has_keep_best()) program.clear_keep_best();
  program.MergeFrom(spec);
  return program;
}

bool SpansTheRun(const v1::Schedule& schedule) {
  return schedule.kind() == v1::SCHEDULE_KIND_LINEAR || schedule.kind() == v1::SCHEDULE_KIND_COSINE;
}

}  // namespace ballast
