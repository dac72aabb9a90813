#include "tests/gpu/rank.h"

#include <ATen/ATen.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <filesystem>
#include <fstream>
#include <thread>

#include "common/worker_env.h"
#include "tests/support/bare_task.h"
#include "tests/support/probe_task.h"
#include "worker/engine/device/fingerprint.h"
#include "worker/engine/device/staging.h"
#include "worker/engine/state/state_copy.h"
#include "worker/engine/train/pass_scope.h"

namespace ballast {
namespace {

constexpr int kSteps = 10;

Settings SettingsFor(const std::string& scenario) {
  return {
      .global_batch = scenario == "memory" ? 8192 : 61,
      .replicas = 8,
      .accumulation = 2,
      .steps = kSteps,
      .loader_workers = 1,
      .precision = scenario == "same_bits_bfloat16" ? Precision::kBFloat16 : Precision::kFloat32,
      .optimizer = {.kind = OptimizerSettings::Kind::kAdamW,
                    .lr = 1e-3,
                    .beta1 = 0.9,
                    .beta2 = 0.99,
                    .eps = 1e-8},
      .clip_grad_norm = 1,
      .ema_decay = 0.9};
}

class Rank {
 public:
  explicit Rank(const RankOptions& options)
      : options_(options),
        device_(options.gpu ? OpenGpu() : OpenCpu()),
        settings_(SettingsFor(options.scenario)),
        staging_(*device_) {
    ConfigureTorch(settings_);
    const ProbeOptions probe = {{"width", "600"},
                                {"depth", "6"},
                                {"dropout", "0.1"},
                                {"twice", ""},
                                {"faults", options.folder}};
    task_ = std::make_unique<BareTask>(MakeProbeTask(probe), settings_, *device_);
  }

  void Train(int size, int until_step, Workarounds workarounds = {}) {
    GroupOptions group_options{.rank = options_.rank, .size = size};
    group_options.store = c10::make_intrusive<c10d::FileStore>(
        options_.folder + "/store" + std::to_string(generation_++), -1);
    // The test plays the coordinator: this file says that a worker has died.
    const std::jthread news([&, first = size == options_.size](const std::stop_token& stop) {
      for (; first && !stop.stop_requested();
           std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
        if (std::filesystem::exists(options_.folder + "/died"))
          group_options.cancellation->Cancel("a peer died");
      }
    });
    const std::unique_ptr<Group> group = device_->Connect(group_options);
    if (size > 1) CopyState(*group, 0, options_.rank != 0, CopyScope::kAll, task_->state(), [] {});
    Trainer trainer = task_->TrainerFor(*group, workarounds);
    while (task_->state().progress.step < until_step) {
      if (options_.scenario == "regroup" && options_.rank > 0 &&
          options_.rank == options_.size - 1 && task_->state().progress.step == kSteps / 2) {
        std::ofstream(options_.folder + "/backward.kill." + std::to_string(options_.rank)).close();
      }
      TORCH_CHECK(task_->Step(trainer), "a step was not finite");
    }
    group->GatherBytes("done");
  }

  void SurviveADeath() {
    try {
      Train(options_.size, kSteps);
    } catch (const GroupBroken&) {
      Train(options_.size - 1, kSteps);
      return;
    }
    TORCH_CHECK(options_.size == 1, "no peer died");
  }

  // Peaks only rise, so the smaller ones go first.
  void CompareMemory() {
    Train(options_.size, 2, {.offloading = true});
    const int64_t offloaded = device_->Memory().peak;
    Train(options_.size, kSteps);
    const int64_t fresh = device_->Memory().peak;
    TORCH_CHECK(offloaded < fresh, "offloading saved no memory: ", offloaded, " against ", fresh);
    // What a checkpoint and a restore do.
    std::vector<char> saved(Staging::kBytes);
    for (const auto& [name, tensor] : task_->state().Tensors()) {
      const std::span bytes = std::span(saved).first(tensor.nbytes());
      staging_.Read(tensor, 0, bytes);
      std::ranges::copy(bytes, staging_.Space(bytes.size()).begin());
      staging_.Write(tensor, 0, std::ssize(bytes));
    }
    TORCH_CHECK(device_->Memory().peak == fresh, "a restore raised the peak");
    const auto& cuda = at::detail::getCUDAHooks();
    for (c10::DeviceIndex other = 1; other < cuda.deviceCount(); ++other) {
      TORCH_CHECK(!cuda.hasPrimaryContext(other), "it has a context on cuda:", int{other});
    }
  }

  uint64_t Hash() {
    uint64_t hash = 0;
    for (const auto& [name, tensor] : task_->state().Tensors())
      hash = c10::hash_combine(hash, Fingerprint(tensor));
    return hash;
  }

 private:
  const RankOptions options_;
  const std::unique_ptr<Device> device_;
  const Settings settings_;
  Staging staging_;
  std::unique_ptr<BareTask> task_;
  int generation_ = 0;
};

}  // namespace

uint64_t RunRank(const RankOptions& options) {
  setenv(kWorkerVariable, std::to_string(options.rank).c_str(), /*overwrite=*/1);
  Rank rank(options);
  if (options.scenario == "regroup") {
    rank.SurviveADeath();
  } else if (options.scenario == "memory") {
    rank.CompareMemory();
  } else {
    // Alone, it also shows that offloading changes no bits.
    rank.Train(options.size, kSteps, {.offloading = options.size == 1});
  }
  return rank.Hash();
}

}  // namespace ballast
