#include "worker/engine/state/init_from.h"

#include <ATen/ATen.h>

#include <format>

#include "worker/engine/device/staging.h"
#include "worker/engine/state/tensor_infos.h"
#include "worker/engine/train/progress.h"

namespace ballast {
namespace {

using FileTensors = std::vector<WeightsFile::Tensor>;

NamedTensors Under(std::string_view prefix, const NamedTensors& all) {
  NamedTensors some;
  for (const auto& [name, tensor] : all) {
    if (name.starts_with(prefix)) some.push_back({name.substr(prefix.size()), tensor});
  }
  return some;
}

std::vector<WeightsFile::Target> TargetsOf(const NamedTensors& tensors,
                                           const std::vector<std::string>& extra_states) {
  std::vector<WeightsFile::Target> targets;
  std::map<const c10::TensorImpl*, size_t> firsts;
  for (TensorInfo& info : InfosOf(tensors)) {
    const size_t index = targets.size();
    const auto first = firsts.emplace(tensors[index].tensor.unsafeGetTensorImpl(), index).first;
    targets.push_back({std::move(info), first->second});
  }
  for (const std::string& name : extra_states) targets.push_back({{name}, targets.size()});
  return targets;
}

// Converts the dtype on the way. A stand-in is not read.
void ReadInto(const WeightsFile::Tensor& stored, const at::Tensor& tensor) {
  if (tensor.is_meta()) return;
  stored.read([&](int64_t start, std::span<char> bytes) {
    const at::Tensor values =
        at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).view(ScalarTypeOf(stored.info));
    CopyIn(tensor, start / values.element_size() * tensor.element_size(),
           values.to(tensor.scalar_type()).view(at::kByte));
  });
}

void Fill(const std::vector<std::optional<WeightsFile::Tensor>>& sources,
          const NamedTensors& tensors, const std::function<void()>& on_progress) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    on_progress();
    if (const auto& source = sources[i]) ReadInto(*source, tensors[i].tensor);
  }
}

std::string AskForStep(const WeightsFile& file, const Settings& settings, const Epochs& epochs) {
  std::string text =
      "it does not say how many steps were taken. Give that number as init_from's `step`";
  const std::optional<int64_t> epoch = file.epoch();
  if (!epoch || epochs.streamed()) return text;
  const auto steps = [&](int64_t count) {
    return epochs.aligned ? count * DivideUp(epochs.samples, settings.global_batch)
                          : DivideUp(count * epochs.samples, settings.global_batch);
  };
  return std::format(
      "{}. Its `epoch` is {}: that is step {} if it counts the epochs that are done, or step {} if "
      "it is the last one's index from 0",
      text, *epoch, steps(*epoch), steps(*epoch + 1));
}

// Most tools count the steps. An optimizer's counters, if they agree, check that or stand in for
// it.
std::optional<int64_t> StepOf(const WeightsFile& file, const FileTensors& optimizer) {
  if (file.source().step) return file.source().step;
  std::set<int64_t> counts;
  const at::Tensor count = at::empty({}, at::kLong);
  for (const WeightsFile::Tensor& each : optimizer) {
    if (!each.info.name.ends_with("/step") || !each.info.shape.empty()) continue;
    ReadInto(each, count);
    counts.insert(count.item<int64_t>());
  }
  const std::optional<int64_t> step = file.step();
  if (counts.size() != 1) return step;
  // Mixed precision skips a few.
  const int64_t counted = *counts.begin();
  if (step && std::abs(*step - counted) > 20 + (counted / 20)) {
    file.RefuseToContinue(
        std::format("it says step {}, and its optimizer has taken {}. Give the right number as "
                    "init_from's `step`",
                    *step, counted));
  }
  return step.value_or(counted);
}

void FillOptimizer(const WeightsFile& file, const FileTensors& stored, int64_t epoch,
                   ModelState& state, const std::function<void()>& on_progress) {
  std::vector<TensorInfo> infos;
  for (const WeightsFile::Tensor& each : stored) infos.push_back(each.info);
  std::map<std::string, at::Tensor> targets;
  for (const auto& [name, tensor] : state.rest().Continue(StandInsFor(infos), state.absent(),
                                                          {state.progress.step, epoch, file.lr()}))
    targets[name] = tensor;
  for (const auto& [name, tensor] : Under(kOptimizerPrefix, state.Tensors()))
    targets[name] = tensor;
  if (stored.empty() && !targets.empty())
    file.RefuseToContinue("its optimizer has no state, and the job's does");
  for (const WeightsFile::Tensor& each : stored) {
    const auto target = targets.find(each.info.name);
    if (target == targets.end() || target->second.sizes() != each.info.shape) {
      file.RefuseToContinue("its optimizer has " + each.info.name +
                            ", and the job's has no such state");
    }
    on_progress();
    ReadInto(each, target->second);
  }
}

}  // namespace

std::map<std::string, Snapshot> LoadWeights(WeightsFile& file, const NamedTensors& targets,
                                            const std::vector<std::string>& extra_states,
                                            const std::function<void()>& on_progress) {
  Fill(file.MatchWeights(TargetsOf(targets, extra_states)), targets, on_progress);
  std::map<std::string, Snapshot> found;
  for (const std::string& name : extra_states) {
    const std::optional<WeightsFile::ExtraState> stored = file.ExtraStateFor(name);
    if (!stored) continue;
    Snapshot& state = found[name];
    state.description = stored->json;
    for (const WeightsFile::Tensor& each : stored->tensors) {
      state.tensors.push_back(
          {each.info.name, at::empty(each.info.shape, ScalarTypeOf(each.info))});
      ReadInto(each, state.tensors.back().tensor);
    }
  }
  return found;
}

void InitFrom(WeightsFile& file, const Settings& settings, const Epochs& epochs, ModelState& state,
              const std::function<void()>& on_progress) {
  const NamedTensors weights = Under(kModelPrefix, state.Tensors());
  if (weights.empty()) {
    throw PermanentError(
        "training.init_from fills the module that is tracked as `model`. Fill "
        "others with ballast.load, before the loop");
  }
  const std::vector<std::string> extra_states = state.rest().ExtraStateKeys();
  file.DescribeModel([&] { return state.rest().Save().description; });
  state.rest().SetExtraStates(LoadWeights(file, weights, extra_states, on_progress));
  state.ResetAverage();
  if (!file.source().continue_training) {
    file.notes().emplace_back("loaded the weights only");
    return;
  }

  std::vector<WeightsFile::Parameter> parameters;
  for (const auto& [name, tensor] : state.ParametersOf(kMainModule)) {
    parameters.push_back({{name, "", tensor.sizes().vec()}, tensor.requires_grad()});
  }
  const FileTensors optimizer = file.OptimizerState(parameters);
  const std::optional<int64_t> step = StepOf(file, optimizer);
  if (!step) file.RefuseToContinue(AskForStep(file, settings, epochs));
  state.progress = ProgressAfter(*step, settings, epochs);
  FillOptimizer(file, optimizer, epochs.Completed(state.progress), state, on_progress);
  if (epochs.streamed()) file.notes().emplace_back("the streams start from their beginning");
  if (state.has_average()) {
    if (!file.has_average()) {
      file.RefuseToContinue("the job has ema_decay, and the file no moving average");
    }
    const NamedTensors average = Under(kEmaPrefix, state.Tensors());
    Fill(file.MatchAverage(TargetsOf(average, extra_states)), average, on_progress);
  } else if (file.has_average()) {
    file.notes().emplace_back("left out the moving average, because the job has no ema_decay");
  }
  file.notes().push_back(std::format("going on from step {}", state.progress.step));
}

}  // namespace ballast
