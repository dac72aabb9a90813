#include "checkpoint/import/layouts.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include <ranges>
#include <set>

#include "checkpoint/import/torch_tensor.h"
#include "checkpoint/import/walker.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

using pickle::Value;
using Keys = std::initializer_list<std::string_view>;

const Keys kWeightKeys = {"state_dict", "model",   "model_state_dict", "model_state", "module",
                          "net",        "network", "params",           "weights"};
const Keys kEmaKeys = {"model_ema",      "state_dict_ema", "ema",
                       "ema_state_dict", "ema_model",      "params_ema"};
const Keys kStepKeys = {"global_step", "iter_num", "step", "iter", "iteration", "meta.iter"};

absl::Status Ambiguous(const std::vector<std::string>& keys) {
  return absl::InvalidArgumentError(absl::StrCat(
      "it has weights in each of ", absl::StrJoin(keys, ", "), ". Choose one with `key`"));
}

class Layout {
 public:
  explicit Layout(const std::shared_ptr<TorchFile>& file) : root_(file->root()), walker_(file) {}

  absl::StatusOr<Found> Read(const std::string& key) && {
    found_.ordered = true;
    if (key.empty()) {
      RETURN_IF_ERROR(FindWeights());
    } else {
      RETURN_IF_ERROR(Take(key, "weights", found_.weights));
      if (found_.weights.empty()) return NothingAt(key);
      if (const std::string ema = EmaKey(); !ema.empty() && ema != key) {
        RETURN_IF_ERROR(Take(ema, "moving average", found_.ema));
      }
    }
    NoteIfUnread("the optimizer state", FindOptimizer());
    for (const std::string_view name : kStepKeys) {
      ASSIGN_OR_RETURN(const Value* step, walker_.At(name));
      if (found_.step || step == nullptr || step->kind != Value::Kind::kInteger ||
          step->integer < 0)
        continue;
      found_.step = step->integer;
      used_.emplace(name);
      found_.notes.push_back(absl::StrCat("step ", step->integer, " in ", name));
    }
    NoteLeftOut();
    return std::move(found_);
  }

 private:
  absl::Status NothingAt(const std::string& key) const {
    std::vector<std::string> keys;
    for (const auto& [name, value] : root_.entries) {
      if (keys.size() < 20) keys.push_back(KeyText(*name));
    }
    return absl::NotFoundError(
        absl::StrCat("it has no tensors in ", key, ". Its keys are ", absl::StrJoin(keys, ", ")));
  }

  // The weights are worth having without it.
  void NoteIfUnread(std::string_view what, const absl::Status& status) {
    if (!status.ok())
      found_.notes.push_back(absl::StrCat("left out ", what, ": ", status.message()));
  }

  std::string EmaKey() {
    const absl::StatusOr<std::string> key = OneOf(kEmaKeys);
    NoteIfUnread("the moving average", key.status());
    return key.value_or("");
  }

  absl::Status Take(std::string_view key, std::string_view what, StoredTensors& into) {
    ASSIGN_OR_RETURN(into, walker_.TensorsAt(key));
    // The counters of torch's AveragedModel and of mmengine's.
    if (!key.empty() && (what != "weights" || key == "ema_state_dict")) {
      std::erase_if(into, [](const auto& each) {
        return each.info.name == "n_averaged" || each.info.name == "steps";
      });
    }
    used_.emplace(key.substr(0, key.find('.')));
    found_.notes.push_back(absl::StrCat(what, ": ", Count(std::ssize(into), "tensor"),
                                        key.empty() ? "" : " in ", key));
    return absl::OkStatus();
  }

  // The one of `keys` that holds several things, among them tensors. Empty if none does.
  absl::StatusOr<std::string> OneOf(Keys keys) {
    std::vector<std::string> present;
    for (const std::string_view key : keys) {
      if (root_.Get(key) == nullptr || IsTensor(*root_.Get(key))) continue;
      ASSIGN_OR_RETURN(const StoredTensors tensors, walker_.TensorsAt(key));
      if (!tensors.empty()) present.emplace_back(key);
    }
    if (present.size() < 2) return present.empty() ? "" : present[0];
    return Ambiguous(present);
  }

  // The keys of the user's own under which there are containers of tensors.
  absl::StatusOr<std::vector<std::string>> OtherContainers() {
    std::vector<std::string> keys;
    for (const auto& [name, value] : root_.entries | std::views::take(100)) {
      if (IsTensor(*value) || std::ranges::count(kEmaKeys, name->text) > 0) continue;
      ASSIGN_OR_RETURN(const StoredTensors tensors, walker_.TensorsAt(KeyText(*name)));
      if (!tensors.empty()) keys.push_back(KeyText(*name));
    }
    return keys;
  }

  absl::Status FindUnderOtherKey() {
    ASSIGN_OR_RETURN(const std::vector<std::string> keys, OtherContainers());
    if (found_.ema.empty()) {
      const bool flat = std::ranges::any_of(
          root_.entries, [](const auto& each) { return IsTensor(*each.second); });
      return Take(keys.size() == 1 && !flat ? keys[0] : "", "weights", found_.weights);
    }
    if (keys.size() == 1) return Take(keys[0], "weights", found_.weights);
    if (!keys.empty()) return Ambiguous(keys);
    found_.weights = found_.ema;
    found_.only_average = true;
    found_.notes.emplace_back("it has no raw weights, so the average stands for them");
    return absl::OkStatus();
  }

  absl::Status FindWeights() {
    ASSIGN_OR_RETURN(std::string raw, OneOf(kWeightKeys));
    std::string ema = EmaKey();
    // Lightning and mmengine put the average where the weights usually are.
    if (raw == "state_dict" && root_.Get("current_model_state") != nullptr) {
      ema = std::exchange(raw, "current_model_state");
    } else if (ema == "ema_state_dict" && root_.Get("meta") != nullptr && raw == "state_dict") {
      std::swap(raw, ema);
    }
    if (!ema.empty()) RETURN_IF_ERROR(Take(ema, "moving average", found_.ema));
    return raw.empty() ? FindUnderOtherKey() : Take(raw, "weights", found_.weights);
  }

  absl::Status FindOptimizer() {
    std::vector<std::pair<std::string, const Value*>> all;
    for (const auto& [name, value] : root_.entries) {
      if (!absl::StartsWithIgnoreCase(name->text, "opt") || all.size() > 1) continue;
      if (IsOptimizer(*value)) all.emplace_back(KeyText(*name), value);
      for (const Value* item : value->items) {
        if (all.size() < 2 && IsOptimizer(*item)) all.emplace_back(KeyText(*name), item);
      }
    }
    if (all.size() != 1) return absl::OkStatus();
    ASSIGN_OR_RETURN(found_.optimizer, walker_.Optimizer(*all[0].second));
    used_.insert(all[0].first);
    found_.notes.push_back("optimizer state in " + all[0].first);
    return absl::OkStatus();
  }

  void NoteLeftOut() {
    const bool whole = used_.contains("");
    std::vector<std::string> rest;
    for (const auto& [name, value] : root_.entries) {
      const bool taken = whole && (IsTensor(*value) || !value->entries.empty());
      if (!taken && !used_.contains(KeyText(*name)) && rest.size() < 20)
        rest.push_back(KeyText(*name));
    }
    if (!rest.empty()) found_.notes.push_back("left out: " + absl::StrJoin(rest, ", "));
  }

  const Value& root_;
  Walker walker_;
  Found found_;
  std::set<std::string> used_;
};

}  // namespace

absl::StatusOr<Found> ReadLayout(const std::shared_ptr<TorchFile>& file, const std::string& key) {
  if (IsOptimizer(file->root())) {
    return absl::InvalidArgumentError("it holds an optimizer's state and no weights");
  }
  return Layout(file).Read(key);
}

absl::StatusOr<OptimizerGroups> ReadOptimizer(const std::shared_ptr<TorchFile>& file) {
  if (!IsOptimizer(file->root()))
    return absl::InvalidArgumentError("it is not an optimizer's state");
  return Walker(file).Optimizer(file->root());
}

}  // namespace ballast
