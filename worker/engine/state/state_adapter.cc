#include "worker/engine/state/state_adapter.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>

#include "worker/engine/device/fingerprint.h"
#include "worker/engine/state/parcels.h"
#include "worker/engine/state/tensor_infos.h"

namespace ballast {
namespace {

static_assert(Staging::kBytes >= kMaxRangeBytes);

// Less is hashed in a millisecond or two, for which a checkpoint should not wait a step.
constexpr int64_t kFewestBytesToHashAside = 16 << 20;

NamedTensors SortedByName(NamedTensors tensors) {
  std::ranges::sort(tensors, {}, &NamedTensor::name);
  return tensors;
}

}  // namespace

StateAdapter::StateAdapter(ModelState& state, const Shards& shards, const Device& device,
                           Facts facts)
    : state_(state),
      shards_(shards),
      facts_(facts),
      device_(device),
      load_staging_(device),
      save_staging_(device) {
  InfosOf(state.Save().tensors);
}

std::vector<std::string> StateAdapter::ParameterOrder() const {
  std::vector<std::string> names;
  for (const NamedTensor& each : state_.ParametersOf(kMainModule)) names.push_back(each.name);
  return names;
}

StateSnapshot StateAdapter::Save() {
  Snapshot common = state_.SaveCommon();
  ShardSnapshots shards = state_.SaveShards();
  shards.insert(shards_.others().begin(), shards_.others().end());
  Snapshot snapshot = state_.Join(std::move(common), shards);
  {
    const std::scoped_lock lock(mutex_);
    trained_.merge(state_.TrainableNames());
  }
  NamedTensors tensors = SortedByName(std::move(snapshot.tensors));
  StateSnapshot saved{InfosOf(tensors), std::move(snapshot.description), state_.FrozenNames()};
  for (const auto& [parameter, holders] : shards_.savers()) {
    for (const NamedTensor& each : shards[parameter].tensors) saved.holders[each.name] = holders;
  }
  // A GPU hashes in memory of its own, which beside a step would add to the peak.
  saved.hash_beside_step = facts_.copies_beside_step && device_.id().is_cpu() &&
                           BytesOf(tensors) >= kFewestBytesToHashAside;
  saved.fingerprints = [tensors] {
    at::init_num_threads();
    std::vector<uint64_t> fingerprints;
    fingerprints.reserve(tensors.size());
    for (const NamedTensor& each : tensors) {
      fingerprints.push_back(each.tensor.is_meta() ? 0 : Fingerprint(each.tensor));
    }
    return fingerprints;
  };
  saved.copy = [this, tensors = std::move(tensors),
                aside = device_.StepAside()](std::span<const StateSnapshot::Copy> copies) {
    at::init_num_threads();
    aside([&] {
      for (const auto& [from, to] : copies) {
        save_staging_.Read(tensors[from.tensor].tensor, from.start,
                           {to, static_cast<size_t>(from.size)});
      }
    });
  };
  return saved;
}

bool StateAdapter::HasDiverged(const TensorInfo& tensor, std::span<char> bytes) const {
  if (const std::scoped_lock lock(mutex_); !trained_.contains(tensor.name)) return false;
  at::Tensor values =
      at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).view(ScalarTypeOf(tensor));
  if (values.is_complex()) values = at::view_as_real(values);
  const auto [low, high] = at::aminmax(values);
  return !std::isfinite(low.item<double>()) || !std::isfinite(high.item<double>());
}

std::vector<TensorInfo> StateAdapter::BeginLoad(const std::string& description,
                                                const std::vector<TensorInfo>& saved) {
  loading_.clear();  // What a failed attempt made must go before the next makes it again.
  loading_ = SortedByName(
      state_.BeginLoad(description, saved, [this] { return shards_.AbsentAtStart(); }));
  return InfosOf(loading_);
}

std::span<char> StateAdapter::Place(TensorRange range) {
  // A CPU tensor in row-major order needs no stop on the way.
  const at::Tensor& tensor = loading_[range.tensor].tensor;
  if (!tensor.is_cpu() || !tensor.is_contiguous() || range.size == 0) return {};
  return {static_cast<char*>(tensor.data_ptr()) + range.start, static_cast<size_t>(range.size)};
}

void StateAdapter::Write(TensorRange range, std::span<const char> bytes) {
  at::init_num_threads();
  std::ranges::copy(bytes, load_staging_.Space(bytes.size()).begin());
  load_staging_.Write(loading_[range.tensor].tensor, range.start, range.size);
}

std::vector<std::string> StateAdapter::EndLoad(Progress progress) {
  loading_.clear();
  state_.progress = std::move(progress);
  return state_.rest().EndLoad(/*from_checkpoint=*/true, state_.progress.step,
                               facts_.epochs.Completed(state_.progress));
}

}  // namespace ballast
