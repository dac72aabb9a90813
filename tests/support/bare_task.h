#pragma once

#include <ATen/ATen.h>

#include "worker/engine/cpp/entry_points.h"
#include "worker/engine/cpp/task_modules.h"
#include "worker/engine/train/progress.h"

namespace ballast {

// Trains a Task with no coordinator, in groups that the test makes.
class BareTask {
 public:
  BareTask(std::unique_ptr<Task> task, const Settings& settings, const Device& device)
      : task_(std::move(task)),
        settings_(settings),
        device_(device),
        data_(task_->training_data()),
        generators_(device, {}),
        state_(modules_, modules_, settings) {
    const at::TensorOptions options = at::TensorOptions(device.id()).dtype(at::kFloat);
    modules_.Track(
        [this, options] {
          generators_.Seed(1);
          return task_->MakeModel(options);
        },
        options);
    optimizer_ = &state_.AddOptimizer(kMainOptimizer, kMainModule, settings.optimizer);
    state_.StartShards();
  }

  ModelState& state() { return state_; }

  Trainer TrainerFor(Group& group, Workarounds workarounds = {}) {
    return {settings_, device_, group, state_, generators_, data_, workarounds};
  }

  // Returns whether it was finite.
  bool Step(Trainer& trainer) {
    const LossFunction loss = AsLossFunction([this](const Batch& batch, int slot) {
      return task_->ComputeLoss(modules_.copy(slot), batch);
    });
    const bool finite = trainer.Backward(loss, {}).finite;
    optimizer_->Step(1);
    optimizer_->ZeroGrad();
    state_.UpdateAverage();
    state_.progress.position += settings_.global_batch;
    Advance(settings_, finite, state_.progress);
    return finite;
  }

 private:
  const std::unique_ptr<Task> task_;
  const Settings settings_;
  const Device& device_;
  const DatasetSource data_;
  Generators generators_;
  TaskModules modules_;
  ModelState state_;
  Optimizer* optimizer_ = nullptr;
};

}  // namespace ballast
