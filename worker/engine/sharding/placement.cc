#include "worker/engine/sharding/placement.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "common/contains.h"

namespace ballast {
namespace {

// Workers that differ by less than the mean over this are even enough to move nothing.
constexpr int64_t kTolerance = 50;

std::vector<int> StayingRanks(const PlacementRequest& request) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(request.nodes); ++rank) {
    if (!Contains(request.leaving, rank)) ranks.push_back(rank);
  }
  return ranks;
}

class Planner {
 public:
  Planner(const PlacementRequest& request, const Holders& before)
      : request_(request),
        staying_(StayingRanks(request)),
        copies_(std::min<size_t>(request.copies, staying_.size())),
        most_in_node_(MostCopiesInNode(request)),
        before_(before.empty() ? Holders(request.bytes.size()) : before),
        after_(request.bytes.size()) {}

  Holders Plan() && {
    for (const bool frozen : {false, true}) {
      loads_.assign(request_.nodes.size(), 0);
      held_.assign(request_.nodes.size(), {});
      std::vector<int> parameters = LargestFirst(request_.bytes);
      std::erase_if(parameters, [&](int each) { return request_.frozen[each] != frozen; });
      for (const int parameter : parameters) Keep(parameter);
      for (const int parameter : parameters) Fill(parameter);
      Even();
    }
    for (std::vector<int>& ranks : after_) std::ranges::sort(ranks);
    return std::move(after_);
  }

 private:
  // Beside `holders`, apart from the one that it would replace.
  bool Fits(const std::vector<int>& holders, int rank, int replaced = -1) const {
    const auto neighbours = std::ranges::count_if(holders, [&](int each) {
      return each != replaced && request_.nodes[each] == request_.nodes[rank];
    });
    return !Contains(holders, rank) && neighbours < most_in_node_;
  }

  void Add(int parameter, int rank) {
    after_[parameter].push_back(rank);
    loads_[rank] += request_.bytes[parameter];
    held_[rank].insert(parameter);
  }

  void Remove(int parameter, int rank) {
    std::erase(after_[parameter], rank);
    loads_[rank] -= request_.bytes[parameter];
    held_[rank].erase(parameter);
  }

  // Keeps its holders if all can stay. Otherwise Fill chooses among them.
  void Keep(int parameter) {
    std::vector<int> kept;
    bool all_fit = true;
    for (const int rank : before_[parameter]) {
      if (Contains(request_.leaving, rank)) continue;
      all_fit = all_fit && kept.size() < copies_ && Fits(kept, rank);
      kept.push_back(rank);
    }
    if (!all_fit) return;
    for (const int rank : kept) Add(parameter, rank);
  }

  void Fill(int parameter) {
    const std::set<int> had(before_[parameter].begin(), before_[parameter].end());
    while (after_[parameter].size() < copies_) {
      Add(parameter, std::ranges::min(staying_, {}, [&](int rank) {
            return std::tuple(!Fits(after_[parameter], rank), !had.contains(rank), loads_[rank]);
          }));
    }
  }

  void Even() {
    const int64_t tolerance =
        std::reduce(loads_.begin(), loads_.end()) / std::ssize(staying_) / kTolerance;
    const auto load = [this](int rank) { return std::pair(loads_[rank], rank); };
    std::vector<int> takers = staying_;
    for (std::set<int> givers(staying_.begin(), staying_.end()); !givers.empty();) {
      const int from = std::ranges::max(givers, {}, load);
      std::ranges::sort(takers, {}, load);
      const auto give = [&](bool for_free) {
        return std::ranges::any_of(takers, [&](int to) {
          return loads_[from] - loads_[to] > tolerance && Give(from, to, for_free);
        });
      };
      if (!give(/*for_free=*/true) && !give(/*for_free=*/false)) givers.erase(from);
    }
  }

  // Moves the shard that brings the two closest, if any brings them closer. With `for_free`, only
  // one for which that means no further copy.
  bool Give(int from, int to, bool for_free) {
    const int64_t gap = loads_[from] - loads_[to];
    int best = -1;
    int64_t best_gain = 0;
    for (const int parameter : held_[from]) {
      const int64_t gain = std::min(request_.bytes[parameter], gap - request_.bytes[parameter]);
      if (gain <= best_gain || !Fits(after_[parameter], to, from)) continue;
      if (for_free && Contains(before_[parameter], from) && !Contains(before_[parameter], to))
        continue;
      best = parameter;
      best_gain = gain;
    }
    if (best < 0) return false;
    Remove(best, from);
    Add(best, to);
    return true;
  }

  const PlacementRequest& request_;
  const std::vector<int> staying_;
  const size_t copies_;
  const int most_in_node_;
  const Holders before_;
  Holders after_;
  // By rank, and of the parameters in hand, frozen or not.
  std::vector<int64_t> loads_;
  std::vector<std::set<int>> held_;
};

}  // namespace

std::vector<int> LargestFirst(const std::vector<int64_t>& bytes) {
  std::vector<int> order(bytes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int index) { return bytes[index]; });
  return order;
}

Holders PlanPlacement(const PlacementRequest& request, const Holders& before) {
  return Planner(request, before).Plan();
}

int MostCopiesInNode(const PlacementRequest& request) {
  std::map<int, int> sizes;
  int workers = 0;
  int largest = 0;
  for (const int rank : StayingRanks(request)) {
    ++workers;
    largest = std::max(largest, ++sizes[request.nodes[rank]]);
  }
  const int copies = std::min(request.copies, workers);
  for (int most = 1; most < copies; ++most) {
    int room = 0;
    for (const auto& [node, size] : sizes) room += std::min(size, most);
    // The workers outside the largest node share the copies that it cannot have.
    if (room >= copies && (copies - most) * workers <= 2 * copies * (workers - largest))
      return most;
  }
  return copies;
}

void BalanceFirstHolders(Holders& holders, const std::vector<int64_t>& bytes) {
  std::map<int, int64_t> loads;
  for (const int parameter : LargestFirst(bytes)) {
    std::vector<int>& ranks = holders[parameter];
    if (ranks.empty()) continue;
    std::iter_swap(ranks.begin(),
                   std::ranges::min_element(ranks, {}, [&](int rank) { return loads[rank]; }));
    loads[ranks[0]] += bytes[parameter];
  }
}

}  // namespace ballast
