#include <ATen/ATen.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>

#include <cstdlib>
#include <format>

#include "common/library_env.h"
#include "worker/engine/cuda/hash.h"
#include "worker/engine/cuda/hidden_oom.h"
#include "worker/engine/cuda/nccl.h"
#include "worker/engine/cuda/versions.h"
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
    // Starts CUDA and its allocator, and loads the kernel, so that a GPU that cannot be used fails
    // here.
    HashOnGpu({at::zeros({1}, id())}, id()).cpu();
  }

  at::Device id() const override { return {at::kCUDA, kOwn}; }

  // cuDNN and cuBLAS promise the same bits only for one version and one number of SMs.
  std::string Kind() const override {
    const cudaDeviceProp& gpu = *at::cuda::getDeviceProperties(kOwn);
    return std::format("{} ({} SMs, {})", std::string_view(gpu.name), gpu.multiProcessorCount,
                       CudaLibraryVersions());
  }

  // Torch's cache and what is free. The rest is the driver's, NCCL's or another process's.
  int64_t Capacity() const override {
    const c10::cuda::CUDAGuard guard(kOwn);
    size_t free = 0;
    size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return c10::cuda::CUDACachingAllocator::getDeviceStats(kOwn).reserved_bytes[all].current +
           static_cast<int64_t>(free);
  }

  bool HasRunOutOfMemory() const override { return FailedAllocations(kOwn) > 0; }

  MemoryUse Memory() const override {
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const auto tensors = c10::cuda::CUDACachingAllocator::getDeviceStats(kOwn).allocated_bytes[all];
    return {tensors.current, tensors.peak};
  }

  at::Tensor HostBuffer(int64_t bytes) const override {
    return at::empty({bytes}, at::TensorOptions(at::kByte).pinned_memory(true));
  }

  // The copies are allocated on their own stream, so they need not wait for the compute stream to
  // be done with the memory. Torch keeps a pinned original until its copy has run.
  std::vector<at::Tensor> Upload(std::vector<at::Tensor> tensors) const override {
    const c10::cuda::CUDAStream compute = c10::cuda::getCurrentCUDAStream(kOwn);
    {
      const c10::cuda::CUDAStreamGuard guard(upload_stream_);
      tensors = Device::Upload(std::move(tensors));
    }
    at::cuda::CUDAEvent uploaded;
    uploaded.record(upload_stream_);
    uploaded.block(compute);
    // Or a later upload could take the memory while kernels are still to read it.
    for (const at::Tensor& tensor : tensors) tensor.record_stream(compute.unwrap());
    return tensors;
  }

  at::Tensor Hash(const std::vector<at::Tensor>& tensors) const override {
    return HashOnGpu(tensors, id());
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
    // Offloaded activations leave their pinned blocks in a cache of their own.
    at::getHostAllocator(at::kCUDA)->empty_cache();
    if (options.size == 1) return std::make_unique<GroupOfOne>(options, id());
    return ConnectNccl(options, id());
  }

 private:
  c10::cuda::CUDAStream side_stream_ = c10::cuda::getStreamFromPool(/*isHighPriority=*/false, kOwn);
  // From the other pool than that one and NCCL's, so that it never queues behind them.
  c10::cuda::CUDAStream upload_stream_ =
      c10::cuda::getStreamFromPool(/*isHighPriority=*/true, kOwn);
};

}  // namespace

// See OpenGpu, which takes ownership.
extern "C" Device* OpenCudaDevice() {
  // Only a worker with no agent lacks any, and Ballast has no threads yet.
  for (const auto& [name, value, overrides] : kGpuLibraryVariables) {
    if (std::getenv(name) == nullptr) setenv(name, value, /*overwrite=*/0);
  }
  CheckNcclVersion();
  if (c10::cuda::device_count() == 0) {
    throw PermanentError(
        "there is no GPU that CUDA can use. Check nvidia-smi and the driver's version");
  }
  return new Gpu;
}

}  // namespace ballast
