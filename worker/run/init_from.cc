#include "worker/run/init_from.h"

#include <ATen/ATen.h>

#include "checkpoint/import/find.h"
#include "checkpoint/import/match.h"
#include "checkpoint/import/optimizer_state.h"
#include "checkpoint/manifest.h"
#include "common/status.h"
#include "worker/device/staging.h"
#include "worker/run/convert.h"

namespace ballast {
namespace {

void ThrowIfError(const absl::Status& status) {
  if (absl::IsUnavailable(status)) throw std::runtime_error(std::string(status.message()));
  if (!status.ok()) throw PermanentError(std::string(status.message()));
}

NamedTensors Under(std::string_view prefix, const NamedTensors& all) {
  NamedTensors some;
  for (const auto& [name, tensor] : all) {
    if (name.starts_with(prefix)) some.push_back({name.substr(prefix.size()), tensor});
  }
  return some;
}

class Loading {
 public:
  Loading(const v1::InitFrom& from, std::function<void()> on_progress)
      : from_(from), on_progress_(std::move(on_progress)) {
    absl::StatusOr<Found> found = FindWeights(from);
    ThrowIfError(found.status());
    found_ = *std::move(found);
  }

  const Found& found() const { return found_; }
  std::vector<std::string>& notes() { return found_.notes; }

  // Returns what went into each target.
  std::vector<const StoredTensor*> Fill(const StoredTensors& stored, const NamedTensors& tensors,
                                        std::vector<std::string>& notes) {
    std::vector<Target> targets;
    std::map<const c10::TensorImpl*, size_t> firsts;
    for (TensorInfo& info : InfosOf(tensors)) {
      const size_t index = targets.size();
      const auto first = firsts.emplace(tensors[index].tensor.unsafeGetTensorImpl(), index).first;
      targets.push_back({std::move(info), first->second});
    }
    auto chosen = Match(stored, targets, from_, notes);
    ThrowIfError(Annotate(chosen.status(), from_.path() + " does not fit the model"));
    for (size_t i = 0; i < tensors.size(); ++i) {
      if ((*chosen)[i] != nullptr) Copy(*(*chosen)[i], tensors[i].tensor);
    }
    return *std::move(chosen);
  }

  void Copy(const StoredTensor& stored, const at::Tensor& tensor) {
    on_progress_();
    const int64_t size = *ByteSize(stored.info);
    for (int64_t start = 0; start < size; start += kChunkBytes) {
      const at::Tensor bytes = buffer_.narrow(0, 0, std::min(kChunkBytes, size - start));
      ThrowIfError(
          Annotate(stored.read(start, {static_cast<char*>(bytes.data_ptr()), bytes.nbytes()}),
                   "cannot load " + stored.info.name + " from " + from_.path()));
      const at::Tensor values = bytes.view(ScalarTypeOf(stored.info)).to(tensor.scalar_type());
      CopyIn(tensor, start / ElementSize(stored.info.dtype) * tensor.element_size(),
             values.view(at::kByte));
    }
  }

  [[noreturn]] void Refuse(std::string_view why) const {
    throw PermanentError(absl::StrCat("cannot continue training from ", from_.path(), ": ", why));
  }

 private:
  const v1::InitFrom& from_;
  std::function<void()> on_progress_;
  Found found_;
  at::Tensor buffer_ = at::empty({kChunkBytes}, at::kByte);
};

// In the order that the other tool's model had them, as far as the file tells.
std::vector<Parameter> ParametersOf(const ModelState& state, const Loading& loading,
                                    const std::map<std::string, const StoredTensor*>& sources) {
  std::vector<Parameter> parameters;
  for (const auto& [name, tensor] : state.replicas().parameters()) {
    if (sources.at(name) == nullptr) loading.Refuse(name + " was not loaded from it");
    parameters.push_back(
        {{name, "", tensor.sizes().vec()}, sources.at(name)->info.name, tensor.requires_grad()});
  }
  if (loading.found().ordered) {
    std::ranges::sort(parameters, {},
                      [&](const Parameter& each) { return sources.at(each.info.name); });
  }
  return parameters;
}

// Most tools count the steps. An optimizer's counters, if they agree, check that or stand in for
// it.
int64_t StepOf(Loading& loading, const StoredTensors& optimizer) {
  std::set<int64_t> counts;
  const at::Tensor count = at::empty({}, at::kLong);
  for (const StoredTensor& each : optimizer) {
    if (!each.info.name.ends_with("/step") || !each.info.shape.empty()) continue;
    loading.Copy(each, count);
    counts.insert(count.item<int64_t>());
  }
  const std::optional<int64_t> step = loading.found().step;
  if (counts.size() != 1) {
    if (!step) loading.Refuse("it does not say how many steps were taken");
    return step.value_or(0);
  }
  // Mixed precision skips a few.
  const int64_t counted = *counts.begin();
  if (step && std::abs(*step - counted) > 20 + (counted / 20)) {
    loading.Refuse(absl::StrCat("it says step ", *step, ", and its optimizer has taken ", counted));
  }
  return step.value_or(counted);
}

void FillOptimizer(Loading& loading, const StoredTensors& stored, ModelState& state) {
  NamedTensors like;
  for (const StoredTensor& each : stored) {
    like.push_back({each.info.name, at::empty(each.info.shape, at::TensorOptions(at::kMeta).dtype(
                                                                   ScalarTypeOf(each.info)))});
  }
  std::map<std::string, at::Tensor> targets;
  for (const auto& [name, tensor] : state.program().Continue(like)) targets[name] = tensor;
  for (const auto& [name, tensor] : Under(kOptimizerPrefix, state.Tensors()))
    targets[name] = tensor;
  if (stored.empty() && !targets.empty())
    loading.Refuse("its optimizer has no state, and the job's does");
  for (const StoredTensor& each : stored) {
    const auto target = targets.find(each.info.name);
    if (target == targets.end() || target->second.sizes() != each.info.shape) {
      loading.Refuse("its optimizer has " + each.info.name + ", and the job's has no such state");
    }
    loading.Copy(each, target->second);
  }
}

}  // namespace

std::vector<std::string> LoadWeights(const v1::InitFrom& from, const NamedTensors& targets) {
  Loading loading(from, [] {});
  loading.Fill(loading.found().weights, targets, loading.notes());
  return loading.notes();
}

std::vector<std::string> InitFrom(const v1::InitFrom& from, const Settings& settings,
                                  ModelState& state, const std::function<void()>& on_progress) {
  Loading loading(from, on_progress);
  const Found& found = loading.found();
  const NamedTensors weights = Under(kModelPrefix, state.Tensors());
  std::map<std::string, const StoredTensor*> sources;
  for (const StoredTensor* source : loading.Fill(found.weights, weights, loading.notes())) {
    sources.emplace(weights[sources.size()].name, source);
  }
  state.ResetAverage();
  if (!from.continue_training()) {
    loading.notes().emplace_back("loaded the weights only");
    return loading.notes();
  }

  if (found.only_average) loading.Refuse("it has no raw weights");
  if (found.optimizer.empty()) loading.Refuse("it has no state of a single optimizer");
  const auto optimizer = NameOptimizerState(found.optimizer, ParametersOf(state, loading, sources));
  if (!optimizer.ok()) loading.Refuse(optimizer.status().message());
  state.progress.step = StepOf(loading, *optimizer);
  state.progress.position = state.progress.step * settings.global_batch;
  state.Announce(settings, /*is_main=*/false);
  FillOptimizer(loading, *optimizer, state);
  if (state.average()) {
    if (found.ema.empty()) loading.Refuse("the job has ema_decay, and the file no moving average");
    std::vector<std::string> same_again;
    loading.Fill(found.ema, Under(kEmaPrefix, state.Tensors()), same_again);
  } else if (!found.ema.empty()) {
    loading.notes().emplace_back("left out the moving average, because the job has no ema_decay");
  }
  loading.notes().push_back(absl::StrCat("going on from step ", state.progress.step));
  return loading.notes();
}

}  // namespace ballast
