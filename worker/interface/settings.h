// A job's training, complete and checked. It mirrors Training in spec.proto.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace ballast {

enum class Precision : uint8_t { kFloat32, kFloat64, kBFloat16, kFloat16 };

// The first stands for unset.
enum class Sharding : uint8_t { kWhenNeeded, kNone, kOptimizer };

enum class LossSpikePolicy : uint8_t { kIgnore, kSkip, kRollback };

struct OptimizerSettings {
  enum class Kind : uint8_t { kSgd, kAdam, kAdamW, kProgram };

  struct Group {
    std::vector<std::string> patterns;
    double lr = 0;
    double weight_decay = 0;
  };

  Kind kind = Kind::kSgd;
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0;
  bool nesterov = false;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  std::vector<Group> groups;
};

struct ScheduleSettings {
  enum class Kind : uint8_t { kConstant, kLinear, kCosine, kStep };

  Kind kind = Kind::kConstant;
  int64_t warmup_steps = 0;
  double final_factor = 0;
  int64_t step_size = 1;
  double gamma = 1;
};

struct Settings {
  int global_batch = 1;
  int replicas = 1;
  int accumulation = 1;
  // 0 for all.
  int batch_norm_group = 0;
  // One of these two is 0.
  int64_t steps = 0;
  double epochs = 0;
  uint64_t seed = 0;
  bool shuffle = true;
  int compute_threads = 1;
  int loader_workers = 0;
  Precision precision = Precision::kFloat32;
  bool fast_reduction = false;
  bool deterministic = true;
  int numerics = 2;
  Sharding sharding = Sharding::kWhenNeeded;
  int state_copies = 2;
  OptimizerSettings optimizer;
  ScheduleSettings schedule;
  std::optional<double> clip_grad_norm;
  std::optional<double> ema_decay;
  // 0 for never.
  int64_t eval_every_steps = 0;
  double eval_every_epochs = 0;
  int64_t audit_every_steps = 0;
  LossSpikePolicy on_loss_spike = LossSpikePolicy::kIgnore;
  // The first and the last step of each range.
  std::vector<std::pair<int64_t, int64_t>> skip_steps;
  double lr_scale = 1;
};

}  // namespace ballast
