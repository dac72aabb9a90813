#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace ballast {

// NVIDIA's management library, loaded at run time, so that one agent serves machines with and
// without GPUs. It ignores CUDA_VISIBLE_DEVICES.
class Nvml {
 public:
  using Handle = struct NvmlDevice*;

  struct Gpu {
    Handle handle = nullptr;
    // NVML's, which need not be CUDA's and may change with a reboot.
    unsigned index = 0;
    std::string uuid;
    std::string model;
  };

  struct Memory {
    uint64_t total = 0;
    uint64_t free = 0;
    uint64_t used = 0;
  };

  struct Xid {
    Handle handle = nullptr;
    uint64_t code = 0;
  };

  // Fails with NOT_FOUND on a machine that has no NVIDIA driver.
  static absl::StatusOr<std::unique_ptr<Nvml>> Open();
  ~Nvml();

  // Without those that cannot be opened or are in MIG mode, on which NCCL does not run.
  const std::vector<Gpu>& gpus() const { return gpus_; }

  // Of all that the driver shows, usable or not.
  unsigned count() const { return count_; }

  // Names the first of them that is lost or cannot be opened, as in "GPU 3 is lost". Or empty.
  std::string FindBrokenGpu() const;

  // Fails with DATA_LOSS if the GPU is lost.
  absl::StatusOr<Memory> MemoryOf(Handle gpu) const;
  std::vector<int> ProcessesOn(Handle gpu) const;

  // Does not wait.
  std::optional<Xid> NextXid() const;

 private:
  explicit Nvml(void* library) : library_(library) {}

  template <typename... Arguments>
  int Call(const char* function, Arguments... arguments) const;
  absl::Status Check(int code, std::string_view what) const;
  absl::StatusOr<Gpu> OpenGpu(unsigned index) const;

  void* library_;
  void* events_ = nullptr;
  unsigned count_ = 0;
  std::vector<Gpu> gpus_;
};

}  // namespace ballast
