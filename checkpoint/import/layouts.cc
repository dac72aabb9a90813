#include "checkpoint/import/layouts.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include <ranges>
#include <set>

#include "checkpoint/import/counter.h"
#include "checkpoint/import/match.h"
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
const Keys kStepKeys = {"global_step", "iter_num",        "step", "iter", "iteration",
                        "meta.iter",   "train_state.step"};

constexpr int64_t kMostEpochs = 1'000'000;

absl::Status Ambiguous(const std::vector<std::string>& keys) {
  return absl::InvalidArgumentError(absl::StrCat(
      "it has weights in each of ", absl::StrJoin(keys, ", "), ". Choose one with `key`"));
}

// Whether it is among the entries of a state dict, and so holds no state dict itself.
bool IsEntry(const std::pair<const Value*, const Value*>& entry) {
  return IsTensor(*entry.second) || IsExtraState(entry.first->text);
}

// The counters of torch's AveragedModel and of mmengine's.
bool IsCounter(const StoredTensor& tensor) {
  return tensor.info.name == "n_averaged" || tensor.info.name == "steps";
}

bool IsAverageOf(const StoredTensors& average, const StoredTensors& weights) {
  std::set<std::pair<std::string, std::vector<int64_t>>> shapes;
  for (const StoredTensor& each : weights)
    shapes.emplace(PlainName(each.info.name), each.info.shape);
  return std::ranges::all_of(average, [&](const StoredTensor& each) {
    return IsCounter(each) || shapes.contains({PlainName(each.info.name), each.info.shape});
  });
}

class Layout {
 public:
  explicit Layout(const SavedObject& object) : root_(*object.root), walker_(object) {}

  absl::StatusOr<Found> Read(const std::string& key) && {
    found_.ordered = true;
    RETURN_IF_ERROR(key.empty() ? FindWeights() : FindAt(key));
    NoteIfUnread("the optimizer state", FindOptimizer());
    RETURN_IF_ERROR(FindStep());
    RETURN_IF_ERROR(ListLeftOut());
    return std::move(found_);
  }

 private:
  // Where the raw weights and the average are. Either may be empty.
  struct Places {
    std::string raw;
    std::string ema;
  };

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

  // Given the usual key that the file has, if any.
  Places PlacesWith(const std::string& usual) {
    const absl::StatusOr<std::string> key = OneOf(kEmaKeys);
    NoteIfUnread("the moving average", key.status());
    const std::string ema = key.value_or("");
    // Lightning and mmengine put the average where the weights usually are.
    if (usual == "state_dict") {
      if (root_.Get("current_model_state") != nullptr) return {"current_model_state", usual};
      if (ema == "ema_state_dict" && root_.Get("meta") != nullptr) return {ema, usual};
    }
    return {usual, ema};
  }

  absl::Status Take(const std::string& key, std::string_view what, StoredTensors& into) {
    ASSIGN_OR_RETURN(Walker::Contents contents, walker_.ContentsAt(key));
    into.clear();
    const bool has_counter = what != "weights" || key == "ema_state_dict";
    for (StoredTensor& each : contents.tensors) {
      if (has_counter && IsCounter(each)) {
        contents.others.push_back(each.info.name);
      } else {
        into.push_back(std::move(each));
      }
    }
    for (const std::string& name : contents.others) {
      found_.left_out.push_back(key.empty() ? name : absl::StrCat(key, ".", name));
    }
    used_.insert(key);
    const auto tensors = std::ranges::count(into, nullptr, &StoredTensor::extra);
    found_.notes.push_back(
        absl::StrCat(what, ": ", Count(tensors, "tensor"), key.empty() ? "" : " in ", key));
    return absl::OkStatus();
  }

  void UseAverageAsWeights() {
    found_.weights = found_.ema;
    found_.only_average = true;
  }

  absl::Status FindAt(const std::string& key) {
    // The others may be ambiguous or unreadable, which is what `key` is for.
    const bool has_state_dict = OneOf({"state_dict"}).value_or("") == "state_dict";
    const Places places =
        PlacesWith(has_state_dict ? "state_dict" : OneOf(kWeightKeys).value_or(""));
    const std::string top = key.substr(0, key.find('.'));
    if (top == places.ema || (top != places.raw && std::ranges::count(kEmaKeys, top) > 0)) {
      RETURN_IF_ERROR(Take(key, "moving average", found_.ema));
      UseAverageAsWeights();
    } else {
      RETURN_IF_ERROR(Take(key, "weights", found_.weights));
      NoteIfUnread("the moving average", FindAverageOf(key, places));
    }
    return found_.weights.empty() ? NothingAt(key) : absl::OkStatus();
  }

  // A file of several networks may have the average of another one.
  absl::Status FindAverageOf(const std::string& key, const Places& places) {
    if (places.ema.empty()) return absl::OkStatus();
    const std::string inner = key.substr(std::min(key.find('.'), key.size()));
    for (const std::string& place : {places.ema + inner, places.ema}) {
      ASSIGN_OR_RETURN(const Walker::Contents average, walker_.ContentsAt(place));
      if (!average.tensors.empty() &&
          (key == places.raw || IsAverageOf(average.tensors, found_.weights))) {
        return Take(place, "moving average", found_.ema);
      }
    }
    return absl::OkStatus();
  }

  // The one of `keys` that holds several things, among them tensors. Empty if none does.
  absl::StatusOr<std::string> OneOf(Keys keys) {
    std::vector<std::string> present;
    for (const std::string_view key : keys) {
      if (root_.Get(key) == nullptr || IsTensor(*root_.Get(key))) continue;
      ASSIGN_OR_RETURN(const Walker::Contents contents, walker_.ContentsAt(key));
      if (!contents.tensors.empty()) present.emplace_back(key);
    }
    if (present.size() < 2) return present.empty() ? "" : present[0];
    return Ambiguous(present);
  }

  // The keys of the user's own under which there are containers of tensors.
  absl::StatusOr<std::vector<std::string>> OtherContainers() {
    std::vector<std::string> keys;
    for (const auto& [name, value] : root_.entries | std::views::take(100)) {
      if (IsEntry({name, value}) || std::ranges::count(kEmaKeys, name->text) > 0) continue;
      ASSIGN_OR_RETURN(const Walker::Contents contents, walker_.ContentsAt(KeyText(*name)));
      if (!contents.tensors.empty()) keys.push_back(KeyText(*name));
    }
    return keys;
  }

  absl::Status FindUnderOtherKey() {
    ASSIGN_OR_RETURN(const std::vector<std::string> keys, OtherContainers());
    if (found_.ema.empty()) {
      const bool flat = std::ranges::any_of(root_.entries, IsEntry);
      return Take(keys.size() == 1 && !flat ? keys[0] : "", "weights", found_.weights);
    }
    if (keys.size() == 1) return Take(keys[0], "weights", found_.weights);
    if (!keys.empty()) return Ambiguous(keys);
    UseAverageAsWeights();
    found_.notes.emplace_back("it has no raw weights, so the average stands for them");
    return absl::OkStatus();
  }

  // torchtitan has the model's entries at the top, beside the dicts of all else.
  absl::Status TakeTopEntries() {
    for (const auto& entry : root_.entries) {
      if (IsEntry(entry)) used_.insert(KeyText(*entry.first));
    }
    ASSIGN_OR_RETURN(Walker::Contents contents, walker_.ContentsAt(""));
    found_.weights = std::move(contents.tensors);
    std::erase_if(found_.weights,
                  [&](const StoredTensor& each) { return !used_.contains(each.info.name); });
    const auto tensors = std::ranges::count(found_.weights, nullptr, &StoredTensor::extra);
    found_.notes.push_back("weights: " + Count(tensors, "tensor"));
    return absl::OkStatus();
  }

  absl::Status FindWeights() {
    ASSIGN_OR_RETURN(const std::string usual, OneOf(kWeightKeys));
    if (usual.empty() && root_.Get("train_state") != nullptr &&
        std::ranges::any_of(root_.entries, IsEntry)) {
      return TakeTopEntries();
    }
    const auto [raw, ema] = PlacesWith(usual);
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
    const std::vector<const Value*>& groups = all[0].second->Get("param_groups")->items;
    const Value* lr = groups.empty() ? nullptr : groups[0]->Get("lr");
    if (lr != nullptr && lr->kind == Value::Kind::kFloat) found_.lr = lr->real;
    used_.insert(all[0].first);
    found_.notes.push_back("optimizer state in " + all[0].first);
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<int64_t>> StepAt(std::string_view name) {
    ASSIGN_OR_RETURN(const Value* step, walker_.At(name));
    if (step == nullptr) return std::nullopt;
    if (step->kind == Value::Kind::kInteger && step->integer >= 0) return step->integer;
    // A tensor among the weights is a buffer.
    if (!IsTensor(*step) || used_.contains("") || used_.contains(std::string(name))) {
      return std::nullopt;
    }
    const absl::StatusOr<Walker::Contents> counter = walker_.ContentsAt(name);
    if (!counter.ok()) return std::nullopt;
    return ReadCounter(counter->tensors[0]);
  }

  absl::Status FindStep() {
    const Value* epoch = root_.Get("epoch");
    if (epoch != nullptr && epoch->kind == Value::Kind::kInteger && epoch->integer >= 0 &&
        epoch->integer <= kMostEpochs) {
      found_.epoch = epoch->integer;
    }
    for (const std::string_view name : kStepKeys) {
      ASSIGN_OR_RETURN(found_.step, StepAt(name));
      if (!found_.step) continue;
      used_.emplace(name);
      found_.notes.push_back(absl::StrCat("step ", *found_.step, " in ", name));
      break;
    }
    return absl::OkStatus();
  }

  absl::Status ListLeftOut() {
    std::erase_if(found_.left_out, [&](const std::string& name) { return used_.contains(name); });
    if (used_.contains("")) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<std::string> rest, walker_.Besides(used_));
    found_.left_out.insert(found_.left_out.begin(), rest.begin(), rest.end());
    return absl::OkStatus();
  }

  const Value& root_;
  Walker walker_;
  Found found_;
  std::set<std::string> used_;
};

// PyTorch's tutorial saves all in one Stateful called `app`. What is beside it may hold the step.
absl::StatusOr<Found> ReadWithinApp(const SavedObject& object, std::string_view key) {
  Value merged{.kind = Value::Kind::kDict, .entries = object.root->Get("app")->entries};
  std::ranges::copy_if(object.root->entries, std::back_inserter(merged.entries),
                       [](const auto& entry) { return entry.first->text != "app"; });
  absl::ConsumePrefix(&key, "app.");
  ASSIGN_OR_RETURN(Found found, Layout({&merged, object.open_tensor}).Read(std::string(key)));
  found.notes.insert(found.notes.begin(), "looked inside app");
  return found;
}

bool HasApp(const Value& root) {
  const Value* app = root.Get("app");
  const auto has_weights = [](const Value& dict) {
    return std::ranges::any_of(kWeightKeys, [&](auto key) { return dict.Get(key) != nullptr; });
  };
  return app != nullptr && has_weights(*app) && !has_weights(root);
}

}  // namespace

absl::StatusOr<Found> ReadLayout(const SavedObject& object, const std::string& key) {
  if (IsOptimizer(*object.root)) {
    return absl::InvalidArgumentError("it holds an optimizer's state and no weights");
  }
  return HasApp(*object.root) ? ReadWithinApp(object, key) : Layout(object).Read(key);
}

absl::StatusOr<OptimizerGroups> ReadOptimizer(const SavedObject& object) {
  const Value* inner = object.root->Get("optimizer");
  const Value& optimizer = inner != nullptr ? *inner : *object.root;
  if (!IsOptimizer(optimizer)) return absl::InvalidArgumentError("it is not an optimizer's state");
  return Walker(object).Optimizer(optimizer);
}

}  // namespace ballast
