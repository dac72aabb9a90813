#include "checkpoint/import/optimizer_state.h"

#include <map>
#include <ranges>
#include <set>

#include "checkpoint/import/match.h"
#include "common/status.h"

namespace ballast {
namespace {

using Pairing = std::vector<std::pair<const OptimizerSlot*, const Parameter*>>;

constexpr size_t kMostOpenWays = 1000;

absl::Status Uncertain(std::string_view why) {
  return absl::FailedPreconditionError(absl::StrCat(
      "its optimizer state is stored by position, and ", why,
      ". Save it from an optimizer that was given model.named_parameters(), or leave out "
      "continue_training"));
}

// Counters aside. A parameter that never had a gradient has no state, and fits anywhere.
bool Fits(const OptimizerSlot& slot, const Parameter& parameter) {
  return std::ranges::all_of(slot.state, [&](const StoredTensor& each) {
    return each.info.shape.empty() || each.info.shape == parameter.info.shape;
  });
}

absl::StatusOr<Pairing> PairByName(const OptimizerGroups& groups,
                                   const std::vector<Parameter>& parameters) {
  std::map<std::string, const Parameter*> exact;
  std::multimap<std::string, const Parameter*> plain;
  for (const Parameter& each : parameters) {
    exact[each.stored_name] = &each;
    plain.emplace(PlainName(each.stored_name), &each);
  }
  Pairing pairing;
  std::set<std::string> seen;
  for (const auto& group : groups) {
    for (const OptimizerSlot& slot : group) {
      if (!seen.insert(slot.parameter).second) {
        return absl::FailedPreconditionError("its optimizer has two parameters named " +
                                             slot.parameter);
      }
      const std::string name = PlainName(slot.parameter);
      const Parameter* parameter =
          plain.count(name) == 1 ? plain.find(name)->second : exact[slot.parameter];
      if (parameter == nullptr) {
        return absl::FailedPreconditionError("its optimizer has state for " + slot.parameter +
                                             ", which is not a parameter that was loaded");
      }
      pairing.emplace_back(&slot, parameter);
    }
  }
  return pairing;
}

// Whether the group's shapes are found in order among the parameters in one place only. They are if
// the earliest place is also the latest.
bool FitsOnce(const std::vector<OptimizerSlot>& group, const std::vector<Parameter>& parameters) {
  const auto places = [](auto slots, auto all) {
    std::set<const Parameter*> taken;
    auto slot = slots.begin();
    for (const Parameter& each : all) {
      if (slot == slots.end() || !Fits(*slot, each)) continue;
      taken.insert(&each);
      ++slot;
    }
    return taken;
  };
  return places(std::views::all(group), std::views::all(parameters)) ==
         places(std::views::reverse(group), std::views::reverse(parameters));
}

// A way to deal out the first parameters.
struct Way {
  // For each, its slot; or null for one with no state, which it would make no difference to swap.
  std::vector<const OptimizerSlot*> slots;
  bool only = true;
};
// By how far they have come in each group.
using Ways = std::map<std::vector<size_t>, Way>;

Ways DealNext(const Ways& ways, const OptimizerGroups& groups, const Parameter& parameter) {
  Ways next;
  for (const auto& [taken, way] : ways) {
    for (size_t group = 0; group < groups.size() && next.size() <= kMostOpenWays; ++group) {
      if (taken[group] == groups[group].size()) continue;
      const OptimizerSlot& slot = groups[group][taken[group]];
      if (!Fits(slot, parameter)) continue;
      std::vector<size_t> further = taken;
      ++further[group];
      Way longer = way;
      longer.slots.push_back(slot.state.empty() ? nullptr : &slot);
      Way& known = next.try_emplace(std::move(further), longer).first->second;
      known.only = known.only && longer.only && known.slots == longer.slots;
    }
  }
  return next;
}

absl::StatusOr<Pairing> PairByPosition(const OptimizerGroups& groups,
                                       const std::vector<Parameter>& parameters) {
  constexpr std::string_view kAmbiguous = "its groups fit the model in several ways";
  Ways ways = {{std::vector<size_t>(groups.size()), {}}};
  for (const Parameter& parameter : parameters) {
    ways = DealNext(ways, groups, parameter);
    if (ways.size() > kMostOpenWays) return Uncertain(kAmbiguous);
  }
  if (ways.empty()) return Uncertain("its shapes do not follow the model's parameters");
  const Way& way = ways.begin()->second;
  if (!way.only) return Uncertain(kAmbiguous);
  Pairing pairing;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (way.slots[i] != nullptr) pairing.emplace_back(way.slots[i], &parameters[i]);
  }
  return pairing;
}

}  // namespace

absl::StatusOr<StoredTensors> NameOptimizerState(const OptimizerGroups& groups,
                                                 std::vector<Parameter> parameters) {
  size_t slots = 0;
  bool named = true;
  for (const auto& group : groups) {
    slots += group.size();
    named = named && std::ranges::none_of(group, &std::string::empty, &OptimizerSlot::parameter);
  }
  if (!named && slots != parameters.size()) {
    const bool certain =
        std::ranges::all_of(groups, [&](const auto& each) { return FitsOnce(each, parameters); });
    std::erase_if(parameters, [](const Parameter& each) { return !each.trainable; });
    if (slots == parameters.size() && !certain)
      return Uncertain("could be for the frozen parameters");
    if (slots != parameters.size()) {
      return Uncertain(
          absl::StrCat("is for ", slots, " parameters where the model trains ", parameters.size()));
    }
  }
  ASSIGN_OR_RETURN(const Pairing pairing,
                   named ? PairByName(groups, parameters) : PairByPosition(groups, parameters));
  StoredTensors state;
  for (const auto& [slot, parameter] : pairing) {
    for (const StoredTensor& each : slot->state) {
      if (each.info.dtype.empty()) {
        return absl::FailedPreconditionError("its optimizer's " + each.info.name +
                                             " is not a tensor");
      }
      state.push_back(each);
      state.back().info.name = parameter->info.name + "/" + each.info.name;
    }
  }
  return state;
}

}  // namespace ballast
