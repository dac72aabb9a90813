#include "checkpoint/import/walker.h"

#include <cstring>
#include <map>
#include <set>

#include "checkpoint/import/plain_value.h"
#include "checkpoint/import/torch_tensor.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

constexpr int kMaxDepth = 100;

std::string Join(const std::string& path, const std::string& key) {
  return path.empty() ? key : absl::StrCat(path, ".", key);
}

// Nothing is lost with None, an empty container, or a module with no tensors.
bool IsBlank(const pickle::Value& childless) {
  using enum pickle::Value::Kind;
  return childless.kind == kNone || childless.kind == kList || childless.kind == kDict ||
         childless.Callee() == "collections.OrderedDict" ||
         (childless.state != nullptr && childless.state->Get("_modules") != nullptr);
}

}  // namespace

using pickle::Value;

std::string KeyText(const Value& key) {
  return key.kind == Value::Kind::kText ? ValidUtf8(key.text.substr(0, kMaxNameBytes + 1))
                                        : absl::StrCat(key.integer);
}

bool IsOptimizer(const Value& value) {
  return value.Get("state") != nullptr && value.Get("param_groups") != nullptr;
}

bool IsExtraState(std::string_view key) {
  return key == "_extra_state" || key.ends_with("._extra_state");
}

bool IsWithin(std::string_view path, std::string_view outer) {
  return path.starts_with(outer) && (path.size() == outer.size() || path[outer.size()] == '.');
}

absl::StatusOr<Walker::Children> Walker::ChildrenOf(const Value& value) {
  const Value* fields = value.state;
  RETURN_IF_ERROR(Spend(fields != nullptr ? fields->entries.size() : 0));
  if (fields == nullptr || fields->Get("_modules") == nullptr) return Members(value);
  std::set<std::string> transient;
  if (const Value* set = fields->Get("_non_persistent_buffers_set")) {
    ASSIGN_OR_RETURN(const Children names,
                     Members(set->Argument(0) != nullptr ? *set->Argument(0) : *set));
    for (const auto& [index, name] : names) transient.insert(KeyText(*name));
  }
  Children children;
  for (const char* part : {"_parameters", "_buffers", "_modules"}) {
    if (fields->Get(part) == nullptr) continue;
    ASSIGN_OR_RETURN(const Children some, Members(*fields->Get(part)));
    std::ranges::copy_if(some, std::back_inserter(children),
                         [&](const auto& each) { return !transient.contains(each.first); });
  }
  return children;
}

absl::StatusOr<const Value*> Walker::At(std::string_view path) {
  const Value* value = object_.root;
  while (!path.empty()) {
    ASSIGN_OR_RETURN(const Children children, ChildrenOf(*value));
    const auto child = std::ranges::find_if(
        children, [&](const auto& each) { return IsWithin(path, each.first); });
    if (child == children.end()) return nullptr;
    path.remove_prefix(std::min(path.size(), child->first.size() + 1));
    value = child->second;
  }
  return value;
}

absl::StatusOr<Walker::Contents> Walker::ContentsAt(std::string_view path) {
  Contents contents;
  ASSIGN_OR_RETURN(const Value* value, At(path));
  if (value != nullptr) RETURN_IF_ERROR(Collect(*value, "", 0, contents).status());
  return contents;
}

absl::StatusOr<std::vector<std::string>> Walker::Besides(const std::set<std::string>& paths) {
  std::vector<std::string> rest;
  std::vector<std::pair<std::string, const Value*>> open = {{"", object_.root}};
  while (!open.empty()) {
    const auto [parent, value] = std::move(open.back());
    open.pop_back();
    ASSIGN_OR_RETURN(const Children children, ChildrenOf(*value));
    for (const auto& [key, child] : children) {
      const std::string path = Join(parent, key);
      if (paths.contains(path)) continue;
      RETURN_IF_ERROR(Spend(paths.size() / 8));
      if (std::ranges::any_of(paths, [&](const auto& each) { return IsWithin(each, path); })) {
        open.emplace_back(path, child);
      } else if (rest.size() <= kMostLeftOutNames) {
        rest.push_back(path);
      }
    }
  }
  return rest;
}

absl::StatusOr<OptimizerGroups> Walker::Optimizer(const Value& optimizer) {
  ASSIGN_OR_RETURN(const Children listed, Members(*optimizer.Get("state")));
  const std::map<std::string, const Value*> states(listed.begin(), listed.end());
  OptimizerGroups groups;
  for (const Value* group : optimizer.Get("param_groups")->items) {
    RETURN_IF_ERROR(Spend(1 + group->entries.size()));
    const Value* ids = group->Get("params");
    const Value* names = group->Get("param_names");
    if (ids == nullptr) return absl::DataLossError("its optimizer has a group without parameters");
    ASSIGN_OR_RETURN(const Children members, Members(*ids));
    std::vector<OptimizerSlot>& slots = groups.emplace_back(members.size());
    for (size_t i = 0; i < slots.size(); ++i) {
      const Value& id = *members[i].second;
      if (id.kind == Value::Kind::kText) slots[i].parameter = KeyText(id);
      if (names != nullptr && i < names->items.size())
        slots[i].parameter = KeyText(*names->items[i]);
      const auto state = states.find(KeyText(id));
      if (state == states.end()) continue;
      ASSIGN_OR_RETURN(slots[i].state, SlotState(*state->second));
    }
  }
  return groups;
}

absl::Status Walker::Spend(size_t work) {
  work_ += work;
  if (work_ <= 4 * pickle::kMaxValues) return absl::OkStatus();
  return absl::InvalidArgumentError("its values expand past the limit");
}

absl::StatusOr<Walker::Children> Walker::Members(const Value& value) {
  // Python 2 passed an OrderedDict's pairs to its constructor.
  const Value* pairs = value.Callee() == "collections.OrderedDict" ? value.Argument(0) : nullptr;
  Children children;
  const auto add = [&](const Value& key, const Value* child) {
    children.emplace_back(KeyText(key), child);
    return Spend(1 + (children.back().first.size() / 32));
  };
  for (const auto& [key, child] : value.entries) RETURN_IF_ERROR(add(*key, child));
  for (const Value* item : value.items)
    RETURN_IF_ERROR(add({.integer = std::ssize(children)}, item));
  if (pairs == nullptr) return children;
  RETURN_IF_ERROR(Spend(pairs->items.size()));
  for (const Value* pair : pairs->items) {
    if (pair->items.size() == 2) RETURN_IF_ERROR(add(*pair->items[0], pair->items[1]));
  }
  return children;
}

absl::StatusOr<bool> Walker::Collect(const Value& value, const std::string& name, int depth,
                                     Contents& contents) {
  auto& [tensors, others] = contents;
  if (depth > kMaxDepth || name.size() > kMaxNameBytes || tensors.size() == kMaxImportedTensors) {
    return absl::InvalidArgumentError(
        "it is past a limit: 100 levels of nesting, 4096 bytes in a name or 1,000,000 tensors");
  }
  RETURN_IF_ERROR(Spend(name.size() / 32));
  if (IsTensor(value) || IsExtraState(name)) {
    ASSIGN_OR_RETURN(tensors.emplace_back(), IsTensor(value)
                                                 ? Tensor(value, name.empty() ? "tensor" : name)
                                                 : Extra(value, name));
    return false;
  }
  ASSIGN_OR_RETURN(Children children, ChildrenOf(value));
  if (IsOptimizer(value)) children.clear();
  bool skipped = IsOptimizer(value) || (children.empty() && !IsBlank(value));
  const size_t tensors_before = tensors.size();
  const size_t others_before = others.size();
  for (const auto& [key, child] : children) {
    ASSIGN_OR_RETURN(const bool some, Collect(*child, Join(name, key), depth + 1, contents));
    skipped = skipped || some;
  }
  // A value without tensors is named as a whole.
  if (skipped && tensors.size() == tensors_before && others_before <= kMostLeftOutNames) {
    others.resize(others_before);
    others.push_back(name);
  }
  return skipped;
}

absl::StatusOr<StoredTensor> Walker::Tensor(const Value& value, const std::string& name) {
  RETURN_IF_ERROR(Spend(32));
  return object_.open_tensor(value, name);
}

// One that cannot be rebuilt is an error only for a model that wants it.
absl::StatusOr<StoredTensor> Walker::Extra(const Value& value, const std::string& name) {
  const auto extra = std::make_shared<ExtraState>();
  const auto add_tensor = [&](const Value& tensor) -> absl::StatusOr<std::string> {
    absl::StatusOr<StoredTensor> opened = Tensor(tensor, absl::StrCat(extra->tensors.size()));
    RETURN_IF_ERROR(Annotate(opened.status(), "holds a tensor that cannot be read"));
    return extra->tensors.emplace_back(*std::move(opened)).info.name;
  };
  extra->json = PlainValueJson(value, {add_tensor, [this](size_t work) { return Spend(work); }});
  RETURN_IF_ERROR(Spend(32));
  return StoredTensor{.info = {name}, .extra = extra};
}

// Old versions count steps in an integer. Any other such value is marked by an empty dtype.
absl::StatusOr<StoredTensors> Walker::SlotState(const Value& state) {
  ASSIGN_OR_RETURN(const Children children, Members(state));
  StoredTensors tensors;
  for (const auto& [key, value] : children) {
    if (IsTensor(*value)) {
      if (key.size() > kMaxNameBytes) return absl::DataLossError("its optimizer has a bad key");
      ASSIGN_OR_RETURN(tensors.emplace_back(), Tensor(*value, key));
    } else if (key == "step" && value->kind == Value::Kind::kInteger) {
      tensors.push_back(
          {{key, "F32"},
           [step = static_cast<float>(value->integer)](int64_t, std::span<char> into) {
             std::memcpy(into.data(), &step, sizeof step);
             return absl::OkStatus();
           }});
    } else if (value->kind != Value::Kind::kNone) {
      tensors.push_back({{key}});
    }
  }
  return tensors;
}

}  // namespace ballast
