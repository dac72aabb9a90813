#include "spec/validate.h"

#include <absl/strings/cord.h>
#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include <cmath>
#include <filesystem>

#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "common/uri.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

constexpr char kFieldPayload[] = "ballast/field";
constexpr double kHuge = 1e15;
constexpr int kMaxStateCopies = 64;

// Keeps the first requirement that does not hold.
class Checker {
 public:
  void Require(bool holds, std::string_view field, std::string_view problem) {
    if (holds || !status_.ok()) return;
    status_ = absl::InvalidArgumentError(absl::StrCat(field, ": ", problem));
    status_.SetPayload(kFieldPayload, absl::Cord(field));
  }

  template <typename Number>
  void Range(bool present, std::string_view field, Number number, double low, double high) {
    const auto value = static_cast<double>(number);
    Require(!present || value >= low, field,
            absl::StrFormat("must be at least %g, not %v", low, number));
    Require(!present || value <= high, field,
            absl::StrFormat("must be at most %g, not %v", high, number));
  }

  void Positive(bool present, std::string_view field, double value) {
    Require(!present || value > 0, field, absl::StrFormat("must be above 0, not %g", value));
    Range(present, field, value, 0, kHuge);
  }

  void Fraction(bool present, std::string_view field, double value) {
    Require(!present || (value >= 0 && value < 1), field,
            absl::StrFormat("must be at least 0 and below 1, not %g", value));
  }

  template <typename Enum>
  void Known(bool present, std::string_view field, Enum value) {
    const auto* known = google::protobuf::GetEnumDescriptor<Enum>()->FindValueByNumber(value);
    Require(!present || (known != nullptr && value != 0), field, "is not a known choice");
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

void CheckOptimizer(const v1::Optimizer& o, Checker& check) {
  check.Known(o.has_kind(), "training.optimizer.kind", o.kind());
  check.Range(o.has_lr(), "training.optimizer.lr", o.lr(), 0, kHuge);
  check.Range(o.has_weight_decay(), "training.optimizer.weight_decay", o.weight_decay(), 0, kHuge);
  check.Fraction(o.has_momentum(), "training.optimizer.momentum", o.momentum());
  check.Positive(o.has_eps(), "training.optimizer.eps", o.eps());
  check.Require(o.betas().empty() || o.betas_size() == 2, "training.optimizer.betas",
                "must be two numbers, such as [0.9, 0.999]");
  for (const double beta : o.betas()) check.Fraction(true, "training.optimizer.betas", beta);
  if (o.kind() == v1::OPTIMIZER_KIND_PROGRAM) {
    v1::Optimizer rest = o;
    rest.clear_kind();
    check.Require(rest.ByteSizeLong() == 0, "training.optimizer",
                  "is the program's own, so its settings are made there");
  } else if (o.kind() == v1::OPTIMIZER_KIND_SGD) {
    check.Require(o.betas().empty(), "training.optimizer.betas", "is for adam and adamw only");
    check.Require(!o.has_eps(), "training.optimizer.eps", "is for adam and adamw only");
  } else if (o.has_kind()) {
    check.Require(!o.has_momentum(), "training.optimizer.momentum", "is for sgd only; see betas");
    check.Require(!o.has_nesterov(), "training.optimizer.nesterov", "is for sgd only");
  }
  for (int i = 0; i < o.groups_size(); ++i) {
    const v1::ParameterGroup& group = o.groups(i);
    const std::string path = absl::StrCat("training.optimizer.groups.", i);
    check.Require(!group.match().empty(), path + ".match", "needs a pattern, such as \"*.bias\"");
    check.Range(group.has_lr(), path + ".lr", group.lr(), 0, kHuge);
    check.Range(group.has_weight_decay(), path + ".weight_decay", group.weight_decay(), 0, kHuge);
  }
}

void CheckSchedule(const v1::Schedule& s, Checker& check) {
  check.Known(s.has_kind(), "training.schedule.kind", s.kind());
  check.Range(s.has_warmup_steps(), "training.schedule.warmup_steps", s.warmup_steps(), 0, kHuge);
  check.Range(s.has_final_factor(), "training.schedule.final_factor", s.final_factor(), 0, 1);
  check.Range(s.has_step_size(), "training.schedule.step_size", s.step_size(), 1, kHuge);
  check.Positive(s.has_gamma(), "training.schedule.gamma", s.gamma());
  if (!s.has_kind()) return;
  const bool stepped = s.kind() == v1::SCHEDULE_KIND_STEP;
  check.Require(stepped || !s.has_step_size(), "training.schedule.step_size",
                "is for the step schedule only");
  check.Require(stepped || !s.has_gamma(), "training.schedule.gamma",
                "is for the step schedule only");
  check.Require(SpansTheRun(s) || !s.has_final_factor(), "training.schedule.final_factor",
                "is for the linear and cosine schedules only");
}

void CheckInitFrom(const v1::InitFrom& from, Checker& check) {
  check.Require(!from.path().empty(), "training.init_from.path", "is required");
  check.Require(!from.ema() || !from.continue_training(), "training.init_from.ema",
                "cannot go with continue_training, which goes on from the raw weights");
  check.Range(from.has_step(), "training.init_from.step", from.step(), 0, 1e11);
  check.Require(!from.has_step() || from.continue_training(), "training.init_from.step",
                "needs continue_training: true");
  for (const auto& [old_name, new_name] : from.rename()) {
    check.Require(std::ranges::count(new_name, '*') <= std::ranges::count(old_name, '*'),
                  "training.init_from.rename." + old_name, "has more * on the right than the left");
  }
}

void CheckGivenFields(const v1::Training& t, Checker& check) {
  check.Range(t.has_global_batch(), "training.global_batch", t.global_batch(), 1, 1 << 24);
  check.Range(t.has_replica_batch(), "training.replica_batch", t.replica_batch(), 1, 1 << 24);
  check.Range(t.has_replicas(), "training.replicas", t.replicas(), 1, kMaxReplicas);
  check.Range(t.has_accumulation(), "training.accumulation", t.accumulation(), 1, 65536);
  check.Range(t.has_steps(), "training.steps", t.steps(), 1, 1e11);
  check.Positive(t.has_epochs(), "training.epochs", t.epochs());
  check.Range(t.has_epochs(), "training.epochs", t.epochs(), 0, 1e6);
  check.Range(t.has_compute_threads(), "training.compute_threads", t.compute_threads(), 1, 1024);
  check.Range(t.has_loader_workers(), "training.loader_workers", t.loader_workers(), 0, 256);
  check.Range(t.has_batch_norm_group(), "training.batch_norm_group", t.batch_norm_group(), 1,
              kMaxReplicas);
  check.Range(t.has_numerics(), "training.numerics", t.numerics(), kFirstNumerics, kNewestNumerics);
  check.Known(t.has_precision(), "training.precision", t.precision());
  check.Known(t.has_reduction(), "training.reduction", t.reduction());
  check.Known(t.has_on_out_of_memory(), "training.on_out_of_memory", t.on_out_of_memory());
  check.Known(t.has_sharding(), "training.sharding", t.sharding());
  check.Range(t.has_state_copies(), "training.state_copies", t.state_copies(), 1, kMaxStateCopies);
  check.Range(t.has_audit_every_steps(), "training.audit_every_steps", t.audit_every_steps(), 0,
              kHuge);
  check.Known(t.has_on_loss_spike(), "training.on_loss_spike", t.on_loss_spike());
  for (int i = 0; i < t.skip_steps_size(); ++i) {
    const v1::StepRange& range = t.skip_steps(i);
    const std::string path = absl::StrCat("training.skip_steps.", i);
    check.Range(true, path + ".first", range.first(), 1, kHuge);
    check.Range(true, path + ".last", range.last(), static_cast<double>(range.first()), kHuge);
  }
  check.Positive(t.has_lr_scale(), "training.lr_scale", t.lr_scale());
  check.Positive(t.has_clip_grad_norm(), "training.clip_grad_norm", t.clip_grad_norm());
  check.Fraction(t.has_ema_decay(), "training.ema_decay", t.ema_decay());
  check.Range(t.has_eval_every_steps(), "training.eval_every_steps", t.eval_every_steps(), 1,
              kHuge);
  check.Positive(t.has_eval_every_epochs(), "training.eval_every_epochs", t.eval_every_epochs());
  CheckOptimizer(t.optimizer(), check);
  CheckSchedule(t.schedule(), check);
  if (t.has_init_from()) CheckInitFrom(t.init_from(), check);

  const int64_t passes = int64_t{std::max(1, t.replicas())} * std::max(1, t.accumulation());
  check.Require(!t.has_global_batch() || t.global_batch() >= passes, "training.global_batch",
                absl::StrFormat("must be at least replicas x accumulation, which is %d, not %d",
                                passes, t.global_batch()));
}

void CheckCommand(const v1::JobSpec& spec, Checker& check) {
  check.Require(!spec.command().empty() && !spec.command(0).empty(), "command",
                "is required, such as [ballast-train, --model=cnn, --data=PATH]");
  for (const std::string& word : spec.command()) {
    check.Require(!absl::StrContains(word, '\0'), "command", "holds a NUL character");
  }
  for (const auto& [name, value] : spec.env()) {
    check.Require(!name.empty() &&
                      name.find_first_of(std::string_view("=\0", 2)) == std::string::npos &&
                      !absl::StrContains(value, '\0'),
                  absl::StrCat("env.", name), "is not a valid environment variable");
  }
}

void CheckPolicy(const v1::CheckpointPolicy& c, Checker& check) {
  check.Range(c.has_every_steps(), "checkpoint.every_steps", c.every_steps(), 1, kHuge);
  check.Positive(c.has_every_seconds(), "checkpoint.every_seconds", c.every_seconds());
  check.Range(c.has_keep(), "checkpoint.keep", c.keep(), 1, 10000);
  check.Range(c.has_keep_every_steps(), "checkpoint.keep_every_steps", c.keep_every_steps(), 1,
              kHuge);
  check.Require(!absl::StrContains(c.store(), "://") ||
                    (IsS3(c.store()) && c.store().size() > kS3Scheme.size()),
                "checkpoint.store", "must be a folder's path or s3://BUCKET/PREFIX");
  if (!c.has_keep_best()) return;
  const v1::KeepBest& best = c.keep_best();
  check.Require(!best.metric().empty(), "checkpoint.keep_best.metric", "is required");
  check.Known(best.has_best(), "checkpoint.keep_best.best", best.best());
  check.Require(BestOf(best) != v1::BEST_UNSPECIFIED, "checkpoint.keep_best.best",
                "is required for this metric: lowest or highest, as in keep_best: {metric: NAME, "
                "best: highest}");
  check.Range(best.has_count(), "checkpoint.keep_best.count", best.count(), 1, 10000);
}

void CheckScript(const v1::JobSpec& spec, Checker& check) {
  const std::string why = absl::StrCat("means nothing with `launch: ", ShortName(spec.launch()),
                                       "`, where the script trains and saves by itself");
  check.Require(spec.training().ByteSizeLong() == 0, "training", why);
  check.Require(!spec.has_pause_at_step(), "pause_at_step", why);
  v1::CheckpointPolicy policy = spec.checkpoint();
  policy.clear_store();
  check.Require(policy.ByteSizeLong() == 0, "checkpoint", "all but `store` " + why);
}

}  // namespace

absl::Status ValidateSpec(const v1::JobSpec& spec) {
  Checker check;
  check.Require(spec.ByteSizeLong() <= kMaxSpecBytes, "spec", "is larger than the limit of 1 MiB");
  check.Require(spec.name().size() <= 128, "name", "is longer than the limit of 128 bytes");
  check.Require(spec.name() == Printable(spec.name()) &&
                    spec.name().find_first_of("\n\t") == std::string::npos,
                "name", "holds a control character");
  CheckCommand(spec, check);
  check.Known(spec.launch() != 0, "launch", spec.launch());
  check.Known(spec.device() != 0, "device", spec.device());
  const v1::WorkerRange& workers = spec.workers();
  check.Range(workers.has_min(), "workers.min", workers.min(), 1, kMaxReplicas);
  check.Range(workers.has_max(), "workers.max", workers.max(), MinWorkers(spec), kMaxReplicas);
  check.Range(spec.has_max_restarts(), "max_restarts", spec.max_restarts(), 0, 1e6);
  check.Range(spec.has_pause_at_step(), "pause_at_step", spec.pause_at_step(), 1, kHuge);

  CheckPolicy(spec.checkpoint(), check);
  if (IsPlainScript(spec)) CheckScript(spec, check);
  const v1::Timeouts& t = spec.timeouts();
  check.Positive(t.has_startup_seconds(), "timeouts.startup_seconds", t.startup_seconds());
  check.Positive(t.has_step_seconds(), "timeouts.step_seconds", t.step_seconds());
  check.Positive(t.has_save_seconds(), "timeouts.save_seconds", t.save_seconds());
  check.Range(t.has_stop_seconds(), "timeouts.stop_seconds", t.stop_seconds(), 0, 86400);
  CheckGivenFields(spec.training(), check);
  RETURN_IF_ERROR(check.status());

  // The stock program supplies no training fields, so a missing one can be refused now.
  if (std::filesystem::path(spec.command(0)).filename() != "ballast-train") return absl::OkStatus();
  const int replicas = TakesAllSlots(spec) ? MinWorkers(spec) : MaxWorkers(spec);
  return ValidateTraining(ResolveTraining(spec.training(), {}, replicas));
}

bool TakesAllSlots(const v1::JobSpec& spec) { return MaxWorkers(spec) == kMaxReplicas; }

absl::Status ValidateTraining(const v1::Training& training) {
  Checker check;
  check.Require(training.has_global_batch(), "training.global_batch", "is required");
  check.Require(training.has_steps() || training.has_epochs(), "training.steps",
                "is required, or training.epochs in its place");
  const v1::Optimizer& optimizer = training.optimizer();
  check.Require(optimizer.has_kind(), "training.optimizer.kind", "is required: sgd, adam or adamw");
  check.Require(optimizer.has_lr() || optimizer.kind() == v1::OPTIMIZER_KIND_PROGRAM,
                "training.optimizer.lr", "is required");
  check.Require(!optimizer.nesterov() || optimizer.momentum() > 0, "training.optimizer.nesterov",
                "needs a momentum");
  check.Require(
      training.schedule().kind() != v1::SCHEDULE_KIND_STEP || training.schedule().has_step_size(),
      "training.schedule.step_size", "is required by the step schedule");
  CheckGivenFields(training, check);
  return check.status();
}

absl::Status ValidatePolicy(const v1::CheckpointPolicy& policy) {
  Checker check;
  CheckPolicy(policy, check);
  return check.status();
}

std::string FieldOf(const absl::Status& status) {
  return std::string(status.GetPayload(kFieldPayload).value_or(absl::Cord()));
}

}  // namespace ballast
