#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "common/range.h"

namespace ballast {

// The subtree over the leaves from `first`, which is a multiple of `span`, a power of two.
struct Subtree {
  int64_t first = 0;
  int64_t span = 1;
};

// Sums leaves in one fixed pairwise tree, in whatever order they come and whoever holds them.
// Siblings are added as soon as both are there, so few values are alive at once. `Value` needs a
// `+=` for which a + b equals b + a, as it does in floating point.
template <typename Value>
class TreeSum {
 public:
  struct Partial {
    Subtree subtree;
    Value sum;
  };

  explicit TreeSum(int64_t leaves) : leaves_(leaves) {}

  void Add(Subtree subtree, Value sum) {
    for (; subtree.span < leaves_; subtree = {subtree.first & ~subtree.span, subtree.span * 2}) {
      const int64_t sibling_first = subtree.first ^ subtree.span;
      if (sibling_first >= leaves_) continue;
      const auto sibling = partials_.find(sibling_first);
      if (sibling == partials_.end() || sibling->second.subtree.span != subtree.span) break;
      sum += sibling->second.sum;
      partials_.erase(sibling);
    }
    partials_.emplace(subtree.first, Partial{subtree, std::move(sum)});
  }

  // The largest complete subtrees, from left to right. Leaves the tree empty.
  std::vector<Partial> Take() {
    std::vector<Partial> taken;
    for (auto& [first, partial] : std::exchange(partials_, {})) taken.push_back(std::move(partial));
    return taken;
  }

 private:
  int64_t leaves_;
  std::map<int64_t, Partial> partials_;
};

// The subtrees that the holder of `range` ends up with.
inline std::vector<Subtree> Cover(Range range, int64_t leaves) {
  TreeSum<int> tree(leaves);
  for (int64_t leaf = range.begin; leaf < range.end; ++leaf) tree.Add({leaf, 1}, 1);
  std::vector<Subtree> subtrees;
  for (const auto& partial : tree.Take()) subtrees.push_back(partial.subtree);
  return subtrees;
}

}  // namespace ballast
