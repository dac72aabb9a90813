#include "worker/engine/state/state_copy.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include "worker/engine/device/bytes.h"
#include "worker/engine/device/fingerprint.h"
#include "worker/engine/device/staging.h"
#include "worker/engine/state/tensor_infos.h"
#include "worker/interface/errors.h"

namespace ballast {
namespace {

constexpr int64_t kPieceAlignment = 16;
constexpr int64_t kLargestParcel = 16 << 20;

int64_t Aligned(int64_t bytes) {
  return (bytes + kPieceAlignment - 1) / kPieceAlignment * kPieceAlignment;
}

// Ranges of tensors that travel in one broadcast.
struct Parcel {
  struct Item {
    at::Tensor tensor;
    int64_t start;
    int64_t size;
    int64_t offset;
  };

  std::vector<Item> items;
  int64_t size = 0;
};

std::vector<Parcel> Pack(const NamedTensors& tensors, int64_t limit) {
  std::vector<Parcel> parcels;
  for (const auto& [name, tensor] : tensors) {
    const int64_t total = tensor.numel() * tensor.element_size();
    for (int64_t start = 0; start < total;) {
      if (parcels.empty() || parcels.back().size == limit) parcels.emplace_back();
      Parcel& parcel = parcels.back();
      const int64_t size = std::min(total - start, limit - parcel.size);
      parcel.items.push_back({tensor, start, size, parcel.size});
      parcel.size += Aligned(size);
      start += size;
    }
  }
  return parcels;
}

// What a receiver needs, to make room for the state.
struct Outline {
  std::string description;
  std::vector<TensorInfo> tensors;

  template <typename Io>
  void Fields(Io& io) {
    auto count = static_cast<uint32_t>(tensors.size());
    io(description, count);
    tensors.resize(count);
    for (TensorInfo& each : tensors) io(each.name, each.dtype, each.shape);
  }
};

void CheckSameTensors(const std::vector<TensorInfo>& mine, const std::vector<TensorInfo>& theirs) {
  std::map<std::string, std::vector<TensorInfo>> by_name;
  for (const auto* tensors : {&mine, &theirs}) {
    for (const TensorInfo& each : *tensors) by_name[each.name].push_back(each);
  }
  for (const auto& [name, both] : by_name) {
    if (both.size() == 2 && both[0] == both[1]) continue;
    throw PermanentError("the workers' states differ in the presence, dtype or shape of " + name +
                         ". Every worker must change it alike, and a new one must make it too");
  }
}

struct Receipt {
  Progress progress;
  uint64_t hash = 0;

  template <typename Io>
  void Fields(Io& io) {
    io(progress, hash);
  }
};

}  // namespace

void CopyState(Group& group, int source, bool receive, ModelState& state,
               const std::function<void()>& on_progress) {
  const bool send = group.rank() == source;
  // A worker that only looks on holds the same state as the source, so it cuts the same parcels.
  Snapshot own = receive ? Snapshot() : state.Save();
  Outline outline;
  if (send) outline = {own.description, InfosOf(own.tensors)};
  outline = ByteReader(group.GatherBytes(Encode(outline))[source]).Get<Outline>();
  NamedTensors tensors =
      receive ? state.BeginLoad(outline.description, outline.tensors) : std::move(own.tensors);
  CheckSameTensors(InfosOf(tensors), outline.tensors);
  std::ranges::sort(tensors, {}, &NamedTensor::name);
  // No larger than the gradients that are not there now, so that a copy sets no new peak of memory.
  int64_t limit = kPieceAlignment;
  for (const NamedTensor& each : state.model().parameters)
    limit += each.tensor.numel() * each.tensor.element_size();
  for (const Parcel& parcel : Pack(tensors, std::min(Aligned(limit), kLargestParcel))) {
    const at::Tensor bytes =
        at::zeros({parcel.size}, at::TensorOptions(group.device()).dtype(at::kByte));
    const auto for_each_item = [&](auto copy) {
      for (const Parcel::Item& item : parcel.items) {
        copy(item.tensor, item.start, bytes.narrow(0, item.offset, item.size));
      }
    };
    if (send) for_each_item(CopyOut);
    group.Broadcast(bytes, source)();
    group.ToHost(bytes.narrow(0, 0, 1));  // Or a GPU's host would queue up every parcel's memory.
    if (receive) for_each_item(CopyIn);
    on_progress();
  }

  Receipt mine{.progress = state.progress};
  for (const auto& [name, tensor] : tensors) {
    if (send || receive) mine.hash = c10::hash_combine(mine.hash, Fingerprint(tensor));
    on_progress();
  }
  const Receipt original = DecodeEach<Receipt>(group.GatherBytes(Encode(mine)))[source];
  if (!receive) return;
  if (original.hash != mine.hash) {
    group.cancellation().Cancel("the state that it was sent arrived damaged");
    group.cancellation().ThrowIfCancelled();
  }
  state.rest().EndLoad(/*from_checkpoint=*/false, original.progress.step, /*epoch=*/0);
  state.progress = original.progress;
}

uint64_t ShapeOf(const ModelState& state) {
  std::string text;
  for (const auto& [name, tensor] : state.Tensors()) {
    text += c10::str(name, tensor.scalar_type(), tensor.sizes());
  }
  return std::hash<std::string>()(text);
}

}  // namespace ballast
