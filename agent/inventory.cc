#include "agent/inventory.h"

#include <absl/log/log.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <array>
#include <set>
#include <thread>

#include "common/get_env.h"
#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "common/worker_env.h"

namespace ballast {
namespace {

constexpr char kVisibleDevices[] = "CUDA_VISIBLE_DEVICES";
constexpr char kContainerDevices[] = "NVIDIA_VISIBLE_DEVICES";
constexpr char kModelLabel[] = "gpu_model";
// These report a fault of the program, not of the GPU. NVIDIA's device plugin ignores the same
// ones.
constexpr std::array<uint64_t, 6> kHarmlessXids = {13, 31, 43, 45, 68, 109};

// An entry is an index as nvidia-smi shows it, or the start of a UUID.
absl::StatusOr<std::vector<Nvml::Gpu>> Visible(const std::vector<Nvml::Gpu>& all,
                                               const char* list) {
  if (list == nullptr) return all;
  std::vector<Nvml::Gpu> visible;
  for (std::string_view entry : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    entry = absl::StripAsciiWhitespace(entry);
    if (entry == "-1" || entry == "NoDevFiles") break;  // The customary ways to say "no more".
    const auto matches = [&](const Nvml::Gpu& gpu) {
      return entry == absl::StrCat(gpu.index) || gpu.uuid.starts_with(entry);
    };
    if (std::ranges::count_if(all, matches) != 1 || std::ranges::any_of(visible, matches)) {
      return absl::InvalidArgumentError(
          absl::StrCat(kVisibleDevices, ": \"", entry,
                       "\" does not name one further usable GPU. See nvidia-smi -L"));
    }
    visible.push_back(*std::ranges::find_if(all, matches));
  }
  return visible;
}

// How many GPUs the container's runtime was asked for. Words such as "all" give no count.
int64_t CountGivenToContainer() {
  const std::vector<std::string> entries = absl::StrSplit(GetEnv(kContainerDevices), ',');
  return std::ranges::count_if(std::set(entries.begin(), entries.end()), [](const auto& entry) {
    return entry.starts_with("GPU-") ||
           (!entry.empty() && std::ranges::all_of(entry, absl::ascii_isdigit));
  });
}

// `list` is CUDA_VISIBLE_DEVICES, or null.
absl::StatusOr<std::vector<Nvml::Gpu>> GivenGpus(const Nvml* nvml, const char* list) {
  const int64_t shown = nvml == nullptr ? 0 : nvml->count();
  if (const int64_t given = CountGivenToContainer(); given > shown) {
    return absl::FailedPreconditionError(absl::StrCat(
        kContainerDevices, " names ", Count(given, "GPU"), ", and the driver shows ", shown));
  }
  return Visible(nvml == nullptr ? std::vector<Nvml::Gpu>() : nvml->gpus(), list);
}

absl::Status WithDriverHint(const absl::Status& shortage, const absl::Status& driver) {
  if (driver.ok()) return shortage;
  return absl::FailedPreconditionError(
      absl::StrCat(shortage.message(), ". No NVIDIA driver was found (", driver.message(),
                   "). Put its libraries on LD_LIBRARY_PATH, or to use no GPU set ",
                   kVisibleDevices, " to nothing"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Inventory>> Inventory::Discover(std::optional<int> cpu_slots,
                                                               int min_gpus) {
  auto self = std::make_unique<Inventory>();
  const char* list = std::getenv(kVisibleDevices);
  absl::Status driver;
  // A broken or missing driver must not turn a GPU node into a CPU node without a word.
  if (list == nullptr || *list != '\0') {
    absl::StatusOr<std::unique_ptr<Nvml>> nvml = Nvml::Open();
    driver = nvml.status();
    if (!absl::IsNotFound(driver)) {
      ASSIGN_OR_RETURN(self->nvml_, std::move(nvml));
    }
    absl::StatusOr<std::vector<Nvml::Gpu>> gpus = GivenGpus(self->nvml_.get(), list);
    if (!gpus.ok()) return WithDriverHint(gpus.status(), driver);
    self->gpus_ = *std::move(gpus);
  }
  if (std::ssize(self->gpus_) < min_gpus) {
    return WithDriverHint(absl::FailedPreconditionError(
                              absl::StrCat("--min-gpus is ", min_gpus, ", and the agent can use ",
                                           Count(std::ssize(self->gpus_), "GPU"))),
                          driver);
  }
  self->cpu_slots_ =
      cpu_slots.value_or(self->gpus_.empty() ? std::thread::hardware_concurrency() : 0);
  return self;
}

void Inventory::Describe(v1::Node& node) {
  std::map<Nvml::Handle, std::string> faults;
  while (const std::optional<Nvml::Xid> xid = nvml_ ? nvml_->NextXid() : std::nullopt) {
    if (!Contains(kHarmlessXids, xid->code))
      faults.emplace(xid->handle, absl::StrCat("Xid ", xid->code));
  }
  for (const Nvml::Gpu& gpu : gpus_) {
    v1::Slot& slot = *node.add_slots();
    slot.set_id(gpu.uuid);
    slot.set_device(v1::DEVICE_GPU);
    slot.set_model(gpu.model);
    node.mutable_labels()->emplace(kModelLabel, gpu.model);
    const absl::StatusOr<Nvml::Memory> memory = nvml_->MemoryOf(gpu.handle);
    if (absl::IsDataLoss(memory.status())) faults.emplace(gpu.handle, "the GPU is lost");
    slot.set_memory_total_bytes(static_cast<int64_t>(memory.value_or(Nvml::Memory()).total));
    slot.set_memory_used_bytes(static_cast<int64_t>(memory.value_or(Nvml::Memory()).used));

    const absl::MutexLock lock(mutex_);
    if (faults_.insert(faults.extract(gpu.handle)).inserted) {
      LOG(ERROR) << "withdrawing " << gpu.uuid << ": " << faults_[gpu.handle];
    }
    if (faults_.contains(gpu.handle)) slot.set_fault(faults_[gpu.handle]);
  }
  // As it starts, NCCL opens every GPU that the driver shows, whatever CUDA_VISIBLE_DEVICES says.
  if (!gpus_.empty()) node.set_nccl_fault(nvml_->FindBrokenGpu());
  for (int i = 0; i < cpu_slots_; ++i) {
    v1::Slot& slot = *node.add_slots();
    slot.set_id(absl::StrCat("cpu", i));
    slot.set_device(v1::DEVICE_CPU);
  }
}

std::map<int, std::vector<std::string>> Inventory::GpusByProcessGroup() const {
  std::map<int, std::vector<std::string>> used;
  for (const Nvml::Gpu& gpu : gpus_) {
    for (const int pid : nvml_->ProcessesOn(gpu.handle)) {
      // In a container NVML may give the host's pids, or 0. Those are of no group here.
      if (const int group = pid > 0 ? getpgid(pid) : -1; group > 0) used[group].push_back(gpu.uuid);
    }
  }
  return used;
}

Environment Inventory::EnvironmentFor(const std::string& slot) const {
  if (std::ranges::count(gpus_, slot, &Nvml::Gpu::uuid) == 0) {
    return {{kSlotVariable, slot}, {kDeviceVariable, "cpu"}, {kVisibleDevices, ""}};
  }
  // Its own GPU is first, so that whatever says cuda:0 lands there. The others follow, because NCCL
  // checks peer access through them, and the list cannot change when its peers do.
  std::string visible = slot;
  const absl::MutexLock lock(mutex_);
  for (const Nvml::Gpu& gpu : gpus_) {
    if (gpu.uuid != slot && !faults_.contains(gpu.handle)) absl::StrAppend(&visible, ",", gpu.uuid);
  }
  return {{kSlotVariable, slot}, {kDeviceVariable, "gpu"}, {kVisibleDevices, visible}};
}

}  // namespace ballast
