#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>

#include <cstdlib>

#include "worker/engine/cuda/hidden_oom.h"
#include "worker/engine/cuda/nccl.h"
#include "worker/engine/device/device.h"
#include "worker/interface/errors.h"

namespace ballast {
namespace {

// The agent puts a worker's own GPU first in CUDA_VISIBLE_DEVICES.
constexpr c10::DeviceIndex kOwn = 0;

class GroupOfOne final : public Group {
 public:
  using Group::Group;

 private:
  void Drain() override { hidden_.Check(); }

  HiddenOutOfMemory hidden_{kOwn};
};

class Gpu final : public Device {
 public:
  Gpu() {
    // Starts CUDA and its allocator, so that a GPU that cannot be used fails here.
    at::zeros({1}, id()).cpu();
  }

  at::Device id() const override { return {at::kCUDA, kOwn}; }

  std::string Kind() const override { return at::cuda::getDeviceProperties(kOwn)->name; }

  MemoryUse Memory() const override {
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const auto tensors = c10::cuda::CUDACachingAllocator::getDeviceStats(kOwn).allocated_bytes[all];
    return {tensors.current, tensors.peak};
  }

  at::Tensor HostBuffer(int64_t bytes) const override {
    return at::empty({bytes}, at::TensorOptions(at::kByte).pinned_memory(true));
  }

  std::optional<at::Generator> Generator() const override {
    return at::cuda::detail::getDefaultCUDAGenerator(kOwn);
  }

  Aside StepAside() const override {
    const auto queued = std::make_shared<at::cuda::CUDAEvent>();
    queued->record(c10::cuda::getCurrentCUDAStream(kOwn));
    return [queued, stream = side_stream_](const std::function<void()>& copies) {
      const c10::cuda::CUDAStreamGuard guard(stream);
      queued->block(stream);
      copies();
    };
  }

  std::unique_ptr<Group> Connect(const GroupOptions& options) const override {
    // NCCL and cuBLAS allocate outside Torch's cache, which a step that ran out of memory left
    // full.
    c10::cuda::CUDACachingAllocator::emptyCache();
    if (options.size == 1) return std::make_unique<GroupOfOne>(options, id());
    return ConnectNccl(options, id());
  }

 private:
  c10::cuda::CUDAStream side_stream_ = c10::cuda::getStreamFromPool(/*isHighPriority=*/false, kOwn);
};

}  // namespace

// See OpenGpu, which takes ownership.
extern "C" Device* OpenCudaDevice() {
  // Deterministic cuBLAS needs it, before CUDA starts.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  PrepareNccl();
  if (c10::cuda::device_count() == 0) {
    throw PermanentError(
        "there is no GPU that CUDA can use. Check nvidia-smi and the driver's version");
  }
  return new Gpu;
}

}  // namespace ballast
