#include <ATen/ATen.h>
#include <ATen/Version.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "worker/engine/data/seeds.h"
#include "worker/engine/device/device.h"
#include "worker/engine/device/gloo.h"
#include "worker/engine/device/shared_memory.h"
#include "worker/interface/runtime.h"

namespace ballast {
namespace {

class Cpu final : public Device {
 public:
  Cpu() {
    // Keep freed memory, in one heap for all threads. Otherwise every step faults its activations
    // in anew, which nearly halves a convolutional model's speed.
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
    mallopt(M_ARENA_MAX, 1);
  }

  at::Device id() const override { return at::kCPU; }

  // MKL and oneDNN choose kernels by the model, not only by the instruction set.
  std::string Kind() const override {
    std::string model = "CPU";
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line) && !line.empty();) {
      if (line.starts_with("model name")) model = line.substr(line.find(':') + 2);
    }
    return model + " (" + at::get_cpu_capability() + ")";
  }

  MemoryUse Memory() const override {
    int64_t mapped_pages = 0;
    int64_t resident_pages = 0;
    std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    const int64_t current = resident_pages * sysconf(_SC_PAGESIZE);
    return {current, std::max(current, usage.ru_maxrss * 1024)};
  }

  void Trim() const override { malloc_trim(0); }

  std::unique_ptr<Group> Connect(const GroupOptions& options) const override {
    if (options.size == 1) return std::make_unique<Group>(options, id());
    if (!options.nodes.empty() && options.nodes.front() == options.nodes.back()) {
      if (std::unique_ptr<Group> shared = ConnectSharedMemory(options)) return shared;
    }
    return std::make_unique<GlooGroup>(options, id());
  }
};

}  // namespace

at::Tensor Device::HostBuffer(int64_t bytes) const { return at::empty({bytes}, at::kByte); }

std::vector<at::Tensor> Device::Upload(std::vector<at::Tensor> tensors) const {
  for (at::Tensor& tensor : tensors) {
    tensor = tensor.to(id(), tensor.scalar_type(), /*non_blocking=*/true, /*copy=*/true);
  }
  return tensors;
}

std::vector<uint64_t> HashOnHost(const std::vector<at::Tensor>& tensors) {
  std::vector<uint64_t> hashes;
  hashes.reserve(tensors.size());
  for (const at::Tensor& each : tensors) {
    const std::string_view bytes(static_cast<const char*>(each.const_data_ptr()), each.nbytes());
    hashes.push_back(Scramble(runtime::Hash(bytes) + Scramble(hashes.size())));
  }
  return hashes;
}

at::Tensor Device::Hash(const std::vector<at::Tensor>& tensors) const {
  std::vector<uint64_t> hashes = HashOnHost(tensors);
  return Upload({at::from_blob(hashes.data(), {std::ssize(hashes)}, at::kLong)})[0];
}

std::unique_ptr<Device> OpenCpu() { return std::make_unique<Cpu>(); }

}  // namespace ballast
