#include "worker/engine/state/state_copy.h"

#include <ATen/ATen.h>

#include "worker/engine/device/bytes.h"
#include "worker/engine/state/parcels.h"

namespace ballast {
namespace {

// Where the shards stay out, a parcel has at most this part of the parameters.
constexpr int64_t kShardedParcels = 16;

struct Receipt {
  Progress progress;
  uint64_t hash = 0;
  // The parameters that have a gradient.
  std::vector<int> with_gradient;

  template <typename Io>
  void Fields(Io& io) {
    io(progress, hash, with_gradient);
  }
};

NamedTensors BeginLoad(ModelState& state, const Outline& outline, CopyScope scope) {
  if (scope == CopyScope::kCommon) return state.BeginLoadCommon(outline.description);
  return state.BeginLoad(outline.description, outline.tensors);
}

}  // namespace

void CopyState(Group& group, int source, bool receive, CopyScope scope, ModelState& state,
               const std::function<void()>& on_progress) {
  const bool send = group.rank() == source;
  // A worker that only looks on holds the same state as the source, so it cuts the same parcels.
  Snapshot own;
  if (!receive) own = scope == CopyScope::kCommon ? state.SaveCommon() : state.Save();
  const auto outline =
      ByteReader(group.GatherBytes(Encode(send ? Outline::Of(own) : Outline()))[source])
          .Get<Outline>();
  const NamedTensors tensors = receive ? BeginLoad(state, outline, scope) : std::move(own.tensors);
  outline.CheckFits(tensors);
  // No larger than the gradients that are not there now, so that a copy sets no new peak of memory.
  const NamedTensors& parameters = state.model().parameters;
  const int64_t limit = BytesOf(parameters) / (scope == CopyScope::kCommon ? kShardedParcels : 1);
  for (const Parcel& parcel : Parcel::Cut(tensors, limit)) {
    const at::Tensor bytes = parcel.NewBuffer(group.device());
    if (send) parcel.CopyTo(bytes);
    group.Broadcast(bytes, source)();
    group.ToHost(bytes.narrow(0, 0, 1));  // Or a GPU's host would queue up every parcel's memory.
    if (receive) parcel.CopyFrom(bytes);
    on_progress();
  }

  Receipt mine{.progress = state.progress};
  if (send || receive) mine.hash = FingerprintOf(tensors, on_progress);
  for (int i = 0; send && i < std::ssize(parameters); ++i) {
    if (parameters[i].tensor.grad().defined()) mine.with_gradient.push_back(i);
  }
  const Receipt original = DecodeEach<Receipt>(group.GatherBytes(Encode(mine)))[source];
  if (!receive) return;
  if (original.hash != mine.hash) {
    group.cancellation().Cancel("the state that it was sent arrived damaged");
    group.cancellation().ThrowIfCancelled();
  }
  state.MarkRemoteGradients(original.with_gradient);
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
