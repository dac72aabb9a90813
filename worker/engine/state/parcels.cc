#include "worker/engine/state/parcels.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include <map>

#include "worker/engine/device/fingerprint.h"
#include "worker/engine/device/staging.h"
#include "worker/engine/state/tensor_infos.h"
#include "worker/interface/errors.h"

namespace ballast {
namespace {

constexpr int64_t kItemAlignment = 16;
constexpr int64_t kSmallestLimit = 1 << 10;
constexpr int64_t kLargestParcel = 16 << 20;

int64_t Aligned(int64_t bytes) {
  return (bytes + kItemAlignment - 1) / kItemAlignment * kItemAlignment;
}

}  // namespace

Outline Outline::Of(const Snapshot& snapshot) {
  return {snapshot.description, InfosOf(snapshot.tensors)};
}

void Outline::CheckFits(const NamedTensors& made) const {
  std::map<std::string, std::vector<TensorInfo>> by_name;
  for (const TensorInfo& each : InfosOf(made)) by_name[each.name].push_back(each);
  for (const TensorInfo& each : tensors) by_name[each.name].push_back(each);
  for (const auto& [name, both] : by_name) {
    if (both.size() == 2 && both[0] == both[1]) continue;
    throw PermanentError("the workers' states differ in the presence, dtype or shape of " + name +
                         ". Every worker must change it alike, and a new one must make it too");
  }
}

std::vector<Parcel> Parcel::Cut(NamedTensors tensors, int64_t limit) {
  std::ranges::sort(tensors, {}, &NamedTensor::name);
  limit = std::clamp(Aligned(limit), kSmallestLimit, kLargestParcel);
  std::vector<Parcel> parcels;
  for (const auto& [name, tensor] : tensors) {
    const int64_t total = tensor.numel() * tensor.element_size();
    for (int64_t start = 0; start < total;) {
      if (parcels.empty() || parcels.back().size_ == limit) parcels.emplace_back();
      Parcel& parcel = parcels.back();
      const int64_t size = std::min(total - start, limit - parcel.size_);
      parcel.items_.push_back({tensor, start, size, parcel.size_});
      parcel.size_ += Aligned(size);
      start += size;
    }
  }
  return parcels;
}

at::Tensor Parcel::NewBuffer(at::Device device) const {
  return at::zeros({size_}, at::TensorOptions(device).dtype(at::kByte));
}

void Parcel::CopyTo(const at::Tensor& buffer) const {
  for (const Item& item : items_) {
    CopyOut(item.tensor, item.start, buffer.narrow(0, item.offset, item.size));
  }
}

void Parcel::CopyFrom(const at::Tensor& buffer) const {
  for (const Item& item : items_) {
    CopyIn(item.tensor, item.start, buffer.narrow(0, item.offset, item.size));
  }
}

int64_t BytesOf(const NamedTensors& tensors) {
  int64_t bytes = 0;
  for (const NamedTensor& each : tensors) bytes += each.tensor.numel() * each.tensor.element_size();
  return bytes;
}

uint64_t FingerprintOf(const NamedTensors& tensors, const std::function<void()>& on_progress) {
  uint64_t sum = 0;
  for (const auto& [name, tensor] : tensors) {
    sum += c10::twang_mix64(c10::get_hash(name, Fingerprint(tensor)));
    on_progress();
  }
  return sum;
}

}  // namespace ballast
