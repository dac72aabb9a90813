#include "server/agent/inventory.h"

#include <absl/strings/str_cat.h>

#include <thread>

#include "common/worker_env.h"

namespace ballast {

absl::StatusOr<std::unique_ptr<Inventory>> Inventory::Discover(std::optional<int> cpu_slots) {
  auto inventory = std::make_unique<Inventory>();
  inventory->cpu_slots_ = cpu_slots.value_or(std::thread::hardware_concurrency());
  return inventory;
}

void Inventory::Describe(v1::Node& node) const {
  for (int i = 0; i < cpu_slots_; ++i) {
    v1::Slot& slot = *node.add_slots();
    slot.set_id(absl::StrCat("cpu", i));
    slot.set_device(v1::DEVICE_CPU);
  }
}

Environment Inventory::EnvironmentFor(const std::string& slot) const {
  return {{kSlotVariable, slot}, {kDeviceVariable, "cpu"}, {"CUDA_VISIBLE_DEVICES", ""}};
}

}  // namespace ballast
