#include "worker/engine/session/agreement.h"

#include <algorithm>
#include <map>

namespace ballast {

std::vector<int> WhoGoesAhead(const std::vector<Claim>& claims, bool suspended) {
  std::map<Position, std::vector<int>> holders;
  for (int rank = 0; rank < std::ssize(claims); ++rank) {
    if (claims[rank].holding == Holding::kJobState) holders[claims[rank].position].push_back(rank);
  }
  if (std::ranges::all_of(holders, [](const auto& each) { return each.first.call == kBoundary; })) {
    return {};
  }
  const std::vector<int>& last = holders.begin()->second;
  return last.size() == claims.size() && !suspended ? std::vector<int>() : last;
}

}  // namespace ballast
