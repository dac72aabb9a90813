#include "worker/run/convert.h"

#include <algorithm>

#include "common/text.h"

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

const std::map<at::ScalarType, std::string>& DtypeNames() {
  static const std::map<at::ScalarType, std::string> kNames = {{at::kBool, "BOOL"},
                                                               {at::kByte, "U8"},
                                                               {at::kChar, "I8"},
                                                               {at::kUInt16, "U16"},
                                                               {at::kShort, "I16"},
                                                               {at::kUInt32, "U32"},
                                                               {at::kInt, "I32"},
                                                               {at::kUInt64, "U64"},
                                                               {at::kLong, "I64"},
                                                               {at::kHalf, "F16"},
                                                               {at::kBFloat16, "BF16"},
                                                               {at::kFloat, "F32"},
                                                               {at::kDouble, "F64"},
                                                               {at::kComplexFloat, "C64"},
                                                               {at::kFloat8_e5m2, "F8_E5M2"},
                                                               {at::kFloat8_e4m3fn, "F8_E4M3"}};
  return kNames;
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
                    .optimizer = ToSettings(training.optimizer()),
                    .schedule = ToSettings(training.schedule()),
                    .eval_every_steps = training.eval_every_steps(),
                    .eval_every_epochs = training.eval_every_epochs()};
  if (training.has_clip_grad_norm()) settings.clip_grad_norm = training.clip_grad_norm();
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
          progress.stopped()};
}

void CopyMetrics(const Metrics& metrics, google::protobuf::Map<std::string, double>& out) {
  for (const auto& [name, value] : metrics) out[ValidUtf8(name)] = value;
}

NamedTensors SortedByName(NamedTensors tensors) {
  std::ranges::sort(tensors, {}, &NamedTensor::name);
  return tensors;
}

std::vector<TensorInfo> InfosOf(const NamedTensors& tensors) {
  std::vector<TensorInfo> infos;
  for (const auto& [name, tensor] : tensors) {
    const auto dtype = DtypeNames().find(tensor.scalar_type());
    if (dtype == DtypeNames().end()) {
      throw PermanentError(
          c10::str(name, " is ", tensor.scalar_type(), ", which safetensors lacks"));
    }
    infos.push_back({name, dtype->second, tensor.sizes().vec()});
  }
  return infos;
}

at::ScalarType ScalarTypeOf(const TensorInfo& info) {
  for (const auto& [type, name] : DtypeNames()) {
    if (name == info.dtype) return type;
  }
  throw PermanentError(info.name + " has the unknown dtype " + info.dtype);
}

}  // namespace ballast
