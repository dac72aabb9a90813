#include "checkpoint/import/dcp_tree.h"

#include <absl/strings/strip.h>

#include <map>
#include <set>

#include "common/status.h"

namespace ballast::dcp {
namespace {

using pickle::Value;
using enum Value::Kind;
using Names = std::set<std::string, std::less<>>;

constexpr std::string_view kFlatState = "state.";
constexpr std::string_view kFlatGroups = "param_groups.";

std::string_view TextOf(const Path::value_type& part) {
  const std::string* text = std::get_if<std::string>(&part);
  return text != nullptr ? std::string_view(*text) : "";
}

Path::const_iterator FindPart(const Path& path, std::string_view prefix) {
  return std::ranges::find_if(path,
                              [&](const auto& part) { return TextOf(part).starts_with(prefix); });
}

Path Extended(Path path, const Path& more) {
  path.insert(path.end(), more.begin(), more.end());
  return path;
}

// Takes out the leaves "param_groups.PARAMETER.SETTING". Returns each such optimizer's parameters.
std::map<Path, Names> TakeFlatGroups(std::vector<PlacedValue>& leaves) {
  std::map<Path, Names> optimizers;
  std::erase_if(leaves, [&](const PlacedValue& leaf) {
    const auto part = FindPart(leaf.path, kFlatGroups);
    if (part == leaf.path.end()) return false;
    const std::string_view name = TextOf(*part).substr(kFlatGroups.size());
    optimizers[Path(leaf.path.begin(), part)].emplace(name.substr(0, name.rfind('.')));
    return true;
  });
  return optimizers;
}

// Splits "state.PARAMETER.KEY", where both may have dots.
void SplitFlatState(const std::map<Path, Names>& optimizers, Path& path) {
  const auto optimizer = optimizers.find(Path(path.begin(), path.end() - 1));
  std::string_view rest = TextOf(path.back());
  if (optimizer == optimizers.end() || !absl::ConsumePrefix(&rest, kFlatState)) return;
  for (size_t dot = rest.find('.'); dot != std::string_view::npos; dot = rest.find('.', dot + 1)) {
    if (!optimizer->second.contains(rest.substr(0, dot))) continue;
    path = Extended(optimizer->first,
                    {"state", std::string(rest.substr(0, dot)), std::string(rest.substr(dot + 1))});
    return;
  }
}

class Builder {
 public:
  explicit Builder(pickle::Arena& arena) : arena_(arena), root_(&arena.emplace_back(kDict)) {}

  const Value* root() const { return root_; }

  absl::Status Add(const Path& path, const Value* value) {
    Value* parent = root_;
    for (size_t i = 0; i + 1 < path.size(); ++i) {
      Value*& child = containers_[{parent, path[i]}];
      if (child == nullptr) {
        child = &arena_.emplace_back(std::holds_alternative<size_t>(path[i + 1]) ? kList : kDict);
        RETURN_IF_ERROR(Attach(*parent, path[i], child));
      }
      parent = child;
    }
    return Attach(*parent, path.back(), value);
  }

  // An empty dict is not saved, and the state of plain SGD is one.
  absl::Status AddEmptyStates() {
    for (Value* optimizer : std::exchange(optimizers_, {})) {
      if (optimizer->Get("state") != nullptr) continue;
      RETURN_IF_ERROR(Attach(*optimizer, "state", &arena_.emplace_back(kDict)));
    }
    return absl::OkStatus();
  }

  const Value* Text(const std::string& text) {
    Value& value = arena_.emplace_back(kText);
    value.text = text;
    return &value;
  }

 private:
  absl::Status Attach(Value& parent, const Path::value_type& key, const Value* child) {
    const size_t* index = std::get_if<size_t>(&key);
    if (arena_.size() + (index != nullptr ? *index : 0) > pickle::kMaxValues) {
      return absl::InvalidArgumentError("it is past the limit of 5,000,000 values");
    }
    if (index == nullptr) {
      parent.entries.emplace_back(Text(std::get<std::string>(key)), child);
      if (TextOf(key) == "param_groups") optimizers_.insert(&parent);
      return absl::OkStatus();
    }
    while (parent.items.size() <= *index) parent.items.push_back(&arena_.emplace_back(kNone));
    parent.items[*index] = child;
    return absl::OkStatus();
  }

  pickle::Arena& arena_;
  Value* root_;
  // By parent and key.
  std::map<std::pair<const Value*, Path::value_type>, Value*> containers_;
  std::set<Value*> optimizers_;
};

}  // namespace

bool IsOptimizerSetting(const Path& path) {
  const std::string_view last = TextOf(path.back());
  return FindPart(path, "param_groups") != path.end() && last != "param_groups" &&
         last != "params" && last != "param_names";
}

absl::StatusOr<const Value*> BuildTree(std::vector<PlacedValue> leaves, pickle::Arena& arena) {
  Builder builder(arena);
  const std::map<Path, Names> flattened = TakeFlatGroups(leaves);
  for (PlacedValue& leaf : leaves) {
    SplitFlatState(flattened, leaf.path);
    RETURN_IF_ERROR(builder.Add(leaf.path, leaf.value));
  }
  for (const auto& [optimizer, parameters] : flattened) {
    Value& names = arena.emplace_back(kList);
    for (const std::string& name : parameters) names.items.push_back(builder.Text(name));
    RETURN_IF_ERROR(
        builder.Add(Extended(optimizer, {"param_groups", size_t{0}, "params"}), &names));
  }
  RETURN_IF_ERROR(builder.AddEmptyStates());
  return builder.root();
}

}  // namespace ballast::dcp
