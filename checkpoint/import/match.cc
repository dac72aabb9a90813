#include "checkpoint/import/match.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <fnmatch.h>

#include <map>
#include <set>

#include "checkpoint/manifest.h"
#include "checkpoint/torch_types.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {
namespace {

using Named = std::map<std::string, const StoredTensor*>;

constexpr size_t kMostShown = 8;

bool IsWrapper(std::string_view part) {
  return part == "module" || part == "_orig_mod" || part == "_checkpoint_wrapped_module" ||
         part == "_fsdp_wrapped_module";
}

template <typename Patterns>
bool MatchesAny(const Patterns& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
           fnmatch(pattern.c_str(), PlainName(name).c_str(), 0) == 0;
  });
}

// Each * matches as little as it can.
std::optional<std::string> Rewrite(std::string_view name, const std::string& from,
                                   const std::string& to) {
  const std::vector<std::string_view> fixed = absl::StrSplit(from, '*');
  const std::vector<std::string_view> output = absl::StrSplit(to, '*');
  if (!absl::ConsumePrefix(&name, fixed[0])) return std::nullopt;
  std::string result(output[0]);
  for (size_t i = 1; i < fixed.size(); ++i) {
    const size_t at = i + 1 == fixed.size() ? name.rfind(fixed[i]) : name.find(fixed[i]);
    if (at == std::string_view::npos) return std::nullopt;
    if (i < output.size()) absl::StrAppend(&result, name.substr(0, at), output[i]);
    name.remove_prefix(at + fixed[i].size());
  }
  return name.empty() ? std::optional(result) : std::nullopt;
}

absl::StatusOr<std::string> Renamed(const std::string& name, const v1::InitFrom& rules) {
  std::optional<std::string> result;
  for (const auto& [from, to] : rules.rename()) {
    std::optional<std::string> each = Rewrite(name, from, to);
    if (!each) each = Rewrite(PlainName(name), from, to);
    if (each && result && each != result) {
      return absl::InvalidArgumentError("two patterns of `rename` match " + name);
    }
    if (each) result = each;
  }
  return result.value_or(name);
}

std::string Listed(std::vector<std::string> items, std::string_view separator) {
  const size_t all = items.size();
  items.resize(std::min(all, kMostShown));
  if (all > kMostShown) items.push_back(absl::StrCat("and ", all - kMostShown, " more"));
  return absl::StrJoin(items, separator);
}

absl::StatusOr<bool> SameBytes(const StoredTensor& a, const StoredTensor& b) {
  if (a.extra != nullptr || a.info.Type() != b.info.Type()) return false;
  // A reader may hold one storage at a time, so one tensor is read after the other.
  std::array<std::vector<size_t>, 2> hashes;
  std::string chunk;
  for (const int side : {0, 1}) {
    const int64_t size = *ByteSize(a.info);
    for (int64_t start = 0; start < size; start += kChunkBytes) {
      chunk.resize(std::min(kChunkBytes, size - start));
      RETURN_IF_ERROR((side == 0 ? a : b).read(start, chunk));
      hashes.at(side).push_back(std::hash<std::string>()(chunk));
    }
  }
  return hashes[0] == hashes[1];
}

bool Converts(const TensorInfo& from, const TensorInfo& to) {
  const TorchType* source = FindTorchType(from.dtype);
  const TorchType* target = FindTorchType(to.dtype);
  return source != nullptr && target != nullptr && source->kind == target->kind &&
         (source == target || source->kind != TorchType::Kind::kOpaque);
}

// What torch.nn.utils.weight_norm called a tensor of parametrizations.weight_norm, or "". PyTorch
// loads no other parametrization from its old names.
std::string OldWeightNormName(std::string_view name) {
  std::vector<std::string> parts = absl::StrSplit(name, '.');
  const bool magnitude = parts.back() == "original0";
  if (parts.size() < 3 || parts[parts.size() - 3] != "parametrizations" ||
      (!magnitude && parts.back() != "original1")) {
    return "";
  }
  parts[parts.size() - 3] = parts[parts.size() - 2] + (magnitude ? "_g" : "_v");
  parts.resize(parts.size() - 2);
  return absl::StrJoin(parts, ".");
}

class Matcher {
 public:
  Matcher(std::span<const Target> targets, const v1::InitFrom& rules,
          std::vector<std::string>& notes)
      : targets_(targets), rules_(rules), notes_(notes), chosen_(targets.size()) {}

  absl::StatusOr<std::vector<const StoredTensor*>> Run(const StoredTensors& stored) && {
    RETURN_IF_ERROR(Rename(stored));
    DropIgnored();
    PeelCommonPrefix();
    DropIgnored();
    RETURN_IF_ERROR(Pair());
    RETURN_IF_ERROR(MergeTied());
    CheckTypes();
    CheckLeftovers();
    if (problems_.empty()) return std::move(chosen_);
    return absl::FailedPreconditionError(
        absl::StrCat(Listed(problems_, "; "),
                     ". To load a part, give `rename`, `ignore` or `allow_missing` patterns"));
  }

 private:
  void Note(std::string_view what, const std::vector<std::string>& names) {
    if (!names.empty()) notes_.push_back(absl::StrCat(what, ": ", Listed(names, ", ")));
  }

  absl::Status Rename(const StoredTensors& stored) {
    std::vector<std::string> renamed;
    for (const StoredTensor& tensor : stored) {
      ASSIGN_OR_RETURN(const std::string name, Renamed(tensor.info.name, rules_));
      if (name != tensor.info.name) renamed.push_back(tensor.info.name + " to " + name);
      if (!free_.emplace(name, &tensor).second) {
        return absl::InvalidArgumentError("two of the file's tensors would be named " + name);
      }
    }
    Note("renamed", renamed);
    return absl::OkStatus();
  }

  // Exact matches, then matches but for wrappers.
  std::pair<int, int> Fit(const Named& names) const {
    std::set<std::string> plain;
    for (const auto& [name, tensor] : names) plain.insert(PlainName(name));
    std::pair<int, int> fit;
    for (const Target& target : targets_) {
      for (const std::string& name : {target.info.name, OldWeightNormName(target.info.name)}) {
        fit.first += static_cast<int>(names.count(name));
        fit.second += static_cast<int>(plain.count(PlainName(name)));
      }
    }
    return fit;
  }

  // All names are peeled alike, so a wrapper is never taken for a real submodule called `module`. A
  // part that is no wrapper's, such as Lightning's `model`, goes only if nothing fits with it.
  void PeelCommonPrefix() {
    Named names = free_;
    std::string peeled;
    std::string best_prefix;
    std::pair<int, int> best = Fit(names);
    for (int level = 0; level < 8 && !names.empty(); ++level) {
      const std::string part = names.begin()->first.substr(0, names.begin()->first.find('.'));
      if (!names.begin()->first.starts_with(part + ".") ||
          !names.rbegin()->first.starts_with(part + ".") || (!IsWrapper(part) && best.second > 0)) {
        break;
      }
      Named shorter;
      for (const auto& [name, tensor] : names) shorter[name.substr(part.size() + 1)] = tensor;
      names = std::move(shorter);
      peeled += part + ".";
      if (Fit(names) > best)
        std::tie(best, best_prefix, free_) = std::tuple(Fit(names), peeled, names);
    }
    if (!best_prefix.empty()) notes_.push_back("removed the prefix " + best_prefix);
  }

  void DropIgnored() {
    std::vector<std::string> ignored;
    for (const auto& [name, tensor] : free_) {
      if (MatchesAny(rules_.ignore(), name) || MatchesAny(rules_.ignore(), tensor->info.name))
        ignored.push_back(name);
    }
    for (const std::string& name : ignored) free_.erase(name);
    Note("ignored", ignored);
  }

  absl::Status Pair() {
    std::multimap<std::string, std::string> by_plain_name;
    std::multiset<std::string> wanted;
    for (const auto& [name, tensor] : free_) by_plain_name.emplace(PlainName(name), name);
    for (const Target& target : targets_) wanted.insert(PlainName(target.info.name));
    std::vector<std::string> unwrapped;
    std::vector<std::string> old_names;
    for (size_t i = 0; i < targets_.size(); ++i) {
      std::string name = targets_[i].info.name;
      if (const std::string old = OldWeightNormName(name);
          !old.empty() && !by_plain_name.contains(PlainName(name)) &&
          by_plain_name.contains(PlainName(old))) {
        name = old_names.emplace_back(old);
      }
      const std::string plain = PlainName(name);
      if (!free_.contains(name) && by_plain_name.contains(plain)) {
        if (by_plain_name.count(plain) > 1 || wanted.count(plain) > 1) {
          return absl::FailedPreconditionError(
              "several tensors are named " + plain +
              " once wrappers are left out. Give `rename` patterns");
        }
        name = unwrapped.emplace_back(by_plain_name.find(plain)->second);
      }
      if (const auto found = free_.extract(name)) chosen_[i] = found.mapped();
    }
    Note("left out wrappers' names in", unwrapped);
    Note("took weight_norm's old names", old_names);
    return absl::OkStatus();
  }

  absl::Status MergeTied() {
    for (size_t i = 0; i < targets_.size(); ++i) {
      const size_t first = targets_[i].first;
      if (first == i || chosen_[i] == nullptr) continue;
      if (chosen_[first] != nullptr) {
        ASSIGN_OR_RETURN(const bool same, SameBytes(*chosen_[first], *chosen_[i]));
        if (!same) {
          problems_.push_back(absl::StrCat(targets_[first].info.name, " and ",
                                           targets_[i].info.name,
                                           " are tied in the model and differ in the file"));
        }
      }
      const StoredTensor* own = std::exchange(chosen_[i], nullptr);
      if (chosen_[first] == nullptr) chosen_[first] = own;
    }
    return absl::OkStatus();
  }

  void CheckTypes() {
    std::set<std::string> casts;
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (chosen_[i] == nullptr) continue;
      const TensorInfo& have = chosen_[i]->info;
      const TensorInfo& want = targets_[i].info;
      if (const ExtraState* extra = chosen_[i]->extra.get(); extra != nullptr) {
        if (!want.dtype.empty()) {
          problems_.push_back(want.name + " is a tensor in the model and none in the file");
        } else if (!extra->json.ok()) {
          problems_.push_back(absl::StrCat(have.name, " ", extra->json.status().message()));
        }
      } else if (want.dtype.empty()) {
        continue;
      } else if (have.shape != want.shape || !Converts(have, want)) {
        problems_.push_back(absl::StrCat(want.name, " is ", have.Type(), " in the file and ",
                                         want.Type(), " in the model"));
      } else if (have.dtype != want.dtype) {
        casts.insert(have.dtype + " to " + want.dtype);
      }
    }
    Note("converted", {casts.begin(), casts.end()});
  }

  void CheckLeftovers() {
    std::vector<std::string> extra;
    std::vector<std::string> unwanted;
    for (const auto& [name, tensor] : free_) (tensor->extra ? unwanted : extra).push_back(name);
    Note("left out extra state that the model does not take", unwanted);
    std::vector<std::string> fresh;
    for (size_t i = 0; i < targets_.size(); ++i) {
      const std::string& name = targets_[i].info.name;
      if (chosen_[i] != nullptr || targets_[i].first != i) continue;
      // Files from before PyTorch 0.4.1 do not have that counter.
      if (MatchesAny(rules_.allow_missing(), name) || MatchesAny(rules_.ignore(), name) ||
          name.ends_with("num_batches_tracked")) {
        fresh.push_back(name);
        continue;
      }
      const std::string near = problems_.size() < kMostShown ? Nearest(name, extra) : "";
      problems_.push_back(absl::StrCat(name, " is missing from the file",
                                       near.empty() ? "" : " (it has " + near + ")"));
    }
    for (const std::string& name : extra) problems_.push_back(name + " is not in the model");
    Note("left as the model made them", fresh);
  }

  std::span<const Target> targets_;
  const v1::InitFrom& rules_;
  std::vector<std::string>& notes_;
  // The file's tensors that have no place yet.
  Named free_;
  std::vector<const StoredTensor*> chosen_;
  std::vector<std::string> problems_;
};

}  // namespace

std::string PlainName(std::string_view name) {
  std::vector<std::string_view> parts = absl::StrSplit(name, '.');
  parts.erase(std::remove_if(parts.begin(), parts.end() - 1, IsWrapper), parts.end() - 1);
  return absl::StrJoin(parts, ".");
}

absl::StatusOr<std::vector<const StoredTensor*>> Match(const StoredTensors& stored,
                                                       std::span<const Target> targets,
                                                       const v1::InitFrom& rules,
                                                       std::vector<std::string>& notes) {
  return Matcher(targets, rules, notes).Run(stored);
}

}  // namespace ballast
