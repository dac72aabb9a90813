#include "worker/engine/parallel/offloading.h"

#include <ATen/ATen.h>
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/engine.h>

namespace ballast {
namespace {

// Kernels choose how to vectorise by a pointer's alignment, up to about this.
constexpr int64_t kAlignment = 256;

thread_local const OffloadScope* current_scope = nullptr;

class Offloaded final : public torch::autograd::SavedVariableHooks {
 public:
  explicit Offloaded(const OffloadScope& scope) : scope_(scope) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    if (!scope_.ShouldOffload(tensor)) {
      kept_ = tensor.tensor_data();
      return;
    }
    device_ = tensor.device();
    sizes_ = tensor.sizes().vec();
    strides_ = tensor.strides().vec();
    lead_ = tensor.storage_offset() % (kAlignment / tensor.element_size());
    int64_t span = lead_ + 1;
    for (size_t i = 0; i < sizes_.size(); ++i) span += (sizes_[i] - 1) * strides_[i];
    kept_ = scope_.device().HostBuffer(span * tensor.element_size()).view(tensor.scalar_type());
    kept_.copy_(tensor.tensor_data().as_strided({span}, {1}, tensor.storage_offset() - lead_),
                /*non_blocking=*/true);
  }

  at::Tensor call_unpack_hook() override {
    if (!device_) return kept_;
    return kept_.to(*device_, kept_.scalar_type(), /*non_blocking=*/true)
        .as_strided(sizes_, strides_, lead_);
  }

 private:
  const OffloadScope& scope_;  // Used only while packing.
  at::Tensor kept_;
  // Set if it was offloaded.
  std::optional<at::Device> device_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  int64_t lead_ = 0;
};

// Outside Python, the engine is the only place where saved tensors can be intercepted.
class OffloadEngine final : public torch::autograd::Engine {
 public:
  static Engine& Get() {
    static auto* const engine = new OffloadEngine;
    return *engine;
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return OffloadScope::NewHooks();
  }
};

}  // namespace

bool OffloadScope::active() { return current_scope != nullptr; }

void OffloadScope::InstallEngine() {
  static std::once_flag installed;
  std::call_once(installed, [] {
    at::SavedTensorDefaultHooks::lazy_initialize();
    torch::autograd::set_default_engine_stub(OffloadEngine::Get);
  });
}

std::unique_ptr<torch::autograd::SavedVariableHooks> OffloadScope::NewHooks() {
  return active() ? std::make_unique<Offloaded>(*current_scope) : nullptr;
}

OffloadScope::OffloadScope(const Device& device, const Model& model) : device_(device) {
  for (const auto* tensors : {&model.parameters, &model.buffers}) {
    for (const NamedTensor& each : *tensors)
      resident_.insert(each.tensor.storage().unsafeGetStorageImpl());
  }
  current_scope = this;
}

OffloadScope::~OffloadScope() { current_scope = nullptr; }

bool OffloadScope::ShouldOffload(const at::Tensor& tensor) const {
  return !tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.numel() > 0 &&
         !tensor.is_conj() && !tensor.is_neg() &&
         !resident_.contains(tensor.storage().unsafeGetStorageImpl());
}

}  // namespace ballast
