#include "worker/engine/session/agreement.h"

#include <algorithm>
#include <map>

namespace ballast {

bool IsSharded(const std::vector<Claim>& claims) {
  return std::ranges::any_of(
      claims, [](const Claim& each) { return each.holding == Holding::kJobState && each.sharded; });
}

std::vector<int> WhoGoesAhead(const std::vector<Claim>& claims, bool needs_boundary) {
  std::map<Position, std::vector<int>> holders;
  for (int rank = 0; rank < std::ssize(claims); ++rank) {
    if (claims[rank].holding == Holding::kJobState) holders[claims[rank].position].push_back(rank);
  }
  if (std::ranges::all_of(holders, [](const auto& each) { return each.first.call == kBoundary; }) &&
      (holders.size() <= 1 || !IsSharded(claims))) {
    return {};
  }
  const std::vector<int>& last = holders.begin()->second;
  return last.size() == claims.size() && !needs_boundary ? std::vector<int>() : last;
}

}  // namespace ballast
