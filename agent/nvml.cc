#include "agent/nvml.h"

#include <absl/log/log.h>
#include <dlfcn.h>

#include <array>

#include "common/status.h"

namespace ballast {
namespace {

// From nvml.h, which would otherwise make the CUDA toolkit a dependency of every agent. Functions
// are looked up by their versioned names: the plain ones have older layouts.
constexpr int kSuccess = 0;
constexpr int kTooSmall = 7;
constexpr int kNoDriver = 9;
constexpr int kNoSuchFunction = 13;
constexpr int kGpuLost = 15;
constexpr uint64_t kXidEvents = 0x8;
constexpr unsigned kTextLength = 96;

struct ProcessInfo {
  unsigned pid;
  uint64_t memory;
  unsigned gpu_instance;
  unsigned compute_instance;
};

struct EventData {
  Nvml::Handle device;
  uint64_t type;
  uint64_t xid;
  unsigned gpu_instance;
  unsigned compute_instance;
};

}  // namespace

template <typename... Arguments>
int Nvml::Call(const char* function, Arguments... arguments) const {
  const auto pointer = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, function));
  return pointer == nullptr ? kNoSuchFunction : pointer(arguments...);
}

absl::Status Nvml::Check(int code, std::string_view what) const {
  if (code == kSuccess) return absl::OkStatus();
  const auto describe = reinterpret_cast<const char* (*)(int)>(dlsym(library_, "nvmlErrorString"));
  const std::string message =
      absl::StrCat("NVML cannot ", what, ": ", describe != nullptr ? describe(code) : "error");
  if (code == kNoDriver) return absl::NotFoundError(message);
  return code == kGpuLost ? absl::DataLossError(message) : absl::InternalError(message);
}

absl::StatusOr<std::unique_ptr<Nvml>> Nvml::Open() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NODELETE);
  if (library == nullptr) return absl::NotFoundError(dlerror());
  std::unique_ptr<Nvml> self(new Nvml(library));
  RETURN_IF_ERROR(self->Check(self->Call("nvmlInit_v2"), "start"));
  RETURN_IF_ERROR(
      self->Check(self->Call("nvmlDeviceGetCount_v2", &self->count_), "count the GPUs"));
  if (self->Call("nvmlEventSetCreate", &self->events_) != kSuccess) self->events_ = nullptr;
  for (unsigned index = 0; index < self->count_; ++index) {
    absl::StatusOr<Gpu> gpu = self->OpenGpu(index);
    LOG_IF(WARNING, !gpu.ok()) << "not using GPU " << index << ": " << gpu.status().message();
    if (gpu.ok()) self->gpus_.push_back(*std::move(gpu));
  }
  return self;
}

Nvml::~Nvml() {
  if (events_ != nullptr) Call("nvmlEventSetFree", events_);
  Call("nvmlShutdown");
  dlclose(library_);
}

absl::StatusOr<Nvml::Gpu> Nvml::OpenGpu(unsigned index) const {
  Gpu gpu{.index = index};
  std::array<char, kTextLength> text{};
  RETURN_IF_ERROR(Check(Call("nvmlDeviceGetHandleByIndex_v2", index, &gpu.handle), "open it"));
  RETURN_IF_ERROR(
      Check(Call("nvmlDeviceGetUUID", gpu.handle, text.data(), kTextLength), "name it"));
  gpu.uuid = text.data();
  RETURN_IF_ERROR(
      Check(Call("nvmlDeviceGetName", gpu.handle, text.data(), kTextLength), "name it"));
  gpu.model = text.data();
  unsigned mig = 0;
  unsigned pending = 0;
  if (Call("nvmlDeviceGetMigMode", gpu.handle, &mig, &pending) == kSuccess && mig != 0) {
    return absl::UnimplementedError("it is in MIG mode");
  }
  if (events_ == nullptr ||
      Call("nvmlDeviceRegisterEvents", gpu.handle, kXidEvents, events_) != kSuccess) {
    LOG(WARNING) << "Xid errors on " << gpu.uuid << " cannot be watched";
  }
  return gpu;
}

std::string Nvml::FindBrokenGpu() const {
  for (unsigned index = 0; index < count_; ++index) {
    Handle gpu = nullptr;
    const int opened = Call("nvmlDeviceGetHandleByIndex_v2", index, &gpu);
    if (opened == kGpuLost || (opened == kSuccess && absl::IsDataLoss(MemoryOf(gpu).status()))) {
      return absl::StrCat("GPU ", index, " is lost");
    }
    if (opened != kSuccess) {
      return std::string(Check(opened, absl::StrCat("open GPU ", index)).message());
    }
  }
  return "";
}

absl::StatusOr<Nvml::Memory> Nvml::MemoryOf(Handle gpu) const {
  Memory memory;
  RETURN_IF_ERROR(Check(Call("nvmlDeviceGetMemoryInfo", gpu, &memory), "read the GPU"));
  return memory;
}

std::vector<int> Nvml::ProcessesOn(Handle gpu) const {
  std::vector<ProcessInfo> infos;
  unsigned count = 0;
  int code = kTooSmall;
  for (int attempt = 0; attempt < 3 && code == kTooSmall; ++attempt) {
    count += 16;
    infos.resize(count);
    code = Call("nvmlDeviceGetComputeRunningProcesses_v3", gpu, &count, infos.data());
  }
  std::vector<int> pids;
  for (unsigned i = 0; code == kSuccess && i < count; ++i)
    pids.push_back(static_cast<int>(infos[i].pid));
  return pids;
}

std::optional<Nvml::Xid> Nvml::NextXid() const {
  EventData event{};
  if (events_ == nullptr || Call("nvmlEventSetWait_v2", events_, &event, 0U) != kSuccess)
    return std::nullopt;
  return Xid{event.device, event.xid};
}

}  // namespace ballast
