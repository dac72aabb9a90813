#include "worker/engine/train/task_program.h"

#include <torch/nn/module.h>

#include "worker/engine/parallel/offloading.h"

namespace ballast {
namespace {

class DatasetSource final : public Source {
 public:
  explicit DatasetSource(const Dataset* dataset) : dataset_(dataset) {}

  int64_t size() const override { return dataset_->size(); }

  Inputs Load(const MicroBatch& /*batch*/, std::span<const Sample> samples) const override {
    return {dataset_->Load(samples), std::ssize(samples)};
  }

 private:
  const Dataset* dataset_;
};

class ModuleModel final : public Model {
 public:
  ModuleModel(const Task& task, std::shared_ptr<torch::nn::Module> module)
      : task_(task), module_(std::move(module)) {}

  Contents List() const override {
    Contents all;
    for (const auto& each : module_->named_parameters()) {
      all.parameters.push_back({each.key(), each.value()});
    }
    for (const auto& each : module_->named_buffers())
      all.buffers.push_back({each.key(), each.value()});
    return all;
  }

  void SetEvaluating() override { module_->eval(); }

  Loss ComputeLoss(const Inputs& inputs) override {
    if (OffloadScope::active()) OffloadScope::InstallEngine();
    return task_.ComputeLoss(*module_, inputs.tensors);
  }

  torch::nn::Module* module() override { return module_.get(); }

 private:
  const Task& task_;
  std::shared_ptr<torch::nn::Module> module_;
};

class TaskProgram final : public Program {
 public:
  explicit TaskProgram(std::unique_ptr<Task> task)
      : task_(std::move(task)),
        training_(&task_->training_data()),
        evaluation_(task_->evaluation_data()) {}

  std::unique_ptr<Model> MakeModel(const at::TensorOptions& options) override {
    std::shared_ptr<torch::nn::Module> module = task_->MakeModel(options);
    if (module == nullptr) throw PermanentError("Task::MakeModel returned no model");
    return std::make_unique<ModuleModel>(*task_, std::move(module));
  }

  const Source& training_data() const override { return training_; }

  std::map<std::string, const Source*> evaluation_data() const override {
    if (task_->evaluation_data() == nullptr) return {};
    return {{"", &evaluation_}};
  }

 private:
  std::unique_ptr<Task> task_;
  DatasetSource training_;
  DatasetSource evaluation_;
};

}  // namespace

std::unique_ptr<Program> AsProgram(std::unique_ptr<Task> task) {
  return std::make_unique<TaskProgram>(std::move(task));
}

}  // namespace ballast
