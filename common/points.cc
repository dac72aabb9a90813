#include "common/points.h"

#include <cmath>
#include <format>
#include <set>

namespace ballast {
namespace {

std::string ValueText(const v1::Point& point, const std::string& name) {
  const auto found = point.values().find(name);
  if (found == point.values().end()) return "none";
  return std::isnan(found->second) ? "nan" : std::format("{}", found->second);
}

}  // namespace

bool FingerprintsDiffer(const v1::Point& one, const v1::Point& other) {
  return !one.fingerprint().empty() && !other.fingerprint().empty() &&
         one.fingerprint() != other.fingerprint();
}

std::string DifferenceInValues(const v1::Point& one, const v1::Point& other) {
  // A named `backward` puts its name before both of its metrics.
  constexpr std::string_view kNorm = "grad_norm";
  std::set<std::string> calls = {""};
  for (const v1::Point* point : {&one, &other}) {
    for (const auto& [name, value] : point->values()) {
      if (name.ends_with(kNorm)) calls.insert(name.substr(0, name.size() - kNorm.size()));
    }
  }
  std::vector<std::string> names;
  for (const std::string& call : calls)
    names.insert(names.end(), {call + "loss", call + "grad_norm"});
  names.emplace_back("lr");
  for (const std::string& name : names) {
    const std::string first = ValueText(one, name);
    const std::string second = ValueText(other, name);
    if (first != second) return std::format("{} is {} and {}", name, first, second);
  }
  return "";
}

}  // namespace ballast
