#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/engine/device/group.h"

namespace ballast {

struct MemoryUse {
  int64_t current = 0;
  int64_t peak = 0;
};

// The one device of a worker. Everything that differs between a CPU and a GPU is behind this.
class Device {
 public:
  virtual ~Device() = default;

  virtual at::Device id() const = 0;

  // The kind of processor, in as much detail as affects the bits.
  virtual std::string Kind() const = 0;

  // Thread-safe.
  virtual MemoryUse Memory() const = 0;

  // The most that `current` can be. 0 if that is not known.
  virtual int64_t Capacity() const { return 0; }

  // Whether an allocation has ever failed, even if a library then made do without it.
  virtual bool HasRunOutOfMemory() const { return false; }

  // Hands back to the system what earlier work has freed.
  virtual void Trim() const {}

  // Bytes of host memory that copy to and from the device at full speed.
  virtual at::Tensor HostBuffer(int64_t bytes) const;

  // New copies of host tensors, for the work that this thread queues from now on. They may still be
  // under way, beside its earlier work, so the originals may be freed but not changed.
  virtual std::vector<at::Tensor> Upload(std::vector<at::Tensor> tensors) const;

  // An int64 for each tensor, on the device, that follows every bit of its memory, their order and
  // its place in the list. It does not wait. The tensors are on the device, and have no gaps.
  // Fingerprints are made of it, so it must never change.
  virtual at::Tensor Hash(const std::vector<at::Tensor>& tensors) const;

  // The generator that the device's own kernels draw from, if it is not the CPU's.
  virtual std::optional<at::Generator> Generator() const { return std::nullopt; }

  // Returns a way for another thread to run copies beside this one's later work, and after what it
  // has queued so far.
  using Aside = std::function<void(const std::function<void()>& copies)>;
  virtual Aside StepAside() const {
    return [](const std::function<void()>& copies) { copies(); };
  }

  // Blocks until all the workers have connected, or throws GroupBroken.
  virtual std::unique_ptr<Group> Connect(const GroupOptions& options) const = 0;
};

// Device::Hash for tensors in the host's memory.
std::vector<uint64_t> HashOnHost(const std::vector<at::Tensor>& tensors);

std::unique_ptr<Device> OpenCpu();

// The first GPU in CUDA_VISIBLE_DEVICES. Throws PermanentError if there is none, or if PyTorch
// has no CUDA.
std::unique_ptr<Device> OpenGpu();

}  // namespace ballast
