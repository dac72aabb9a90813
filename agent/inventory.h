#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/nvml.h"
#include "ballast/v1/node.pb.h"
#include "common/spawn.h"

namespace ballast {

// The slots of this machine: its GPUs, as far as this process's CUDA_VISIBLE_DEVICES allows, and
// CPU slots. Thread-safe.
class Inventory {
 public:
  // Without a count, a machine with no GPU gets one CPU slot per core. Fails if there are fewer
  // GPUs than `min_gpus`, or than CUDA_VISIBLE_DEVICES or NVIDIA_VISIBLE_DEVICES names.
  static absl::StatusOr<std::unique_ptr<Inventory>> Discover(std::optional<int> cpu_slots,
                                                             int min_gpus = 0);

  int gpu_count() const { return static_cast<int>(gpus_.size()); }
  // Before it is shared.
  void set_cpu_slots(int count) { cpu_slots_ = count; }

  // Adds the slots, as they are now, the GPU model's label and any `nccl_fault`. A GPU that has
  // been lost or has shown a fatal Xid stays withdrawn for the agent's life.
  void Describe(v1::Node& node);

  // By process group, the GPUs on which its processes hold memory.
  std::map<int, std::vector<std::string>> GpusByProcessGroup() const;

  // What a worker must have in its environment to run on the slot.
  Environment EnvironmentFor(const std::string& slot) const;

 private:
  int cpu_slots_ = 0;
  std::unique_ptr<Nvml> nvml_;
  std::vector<Nvml::Gpu> gpus_;

  mutable absl::Mutex mutex_;
  std::map<Nvml::Handle, std::string> faults_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ballast
