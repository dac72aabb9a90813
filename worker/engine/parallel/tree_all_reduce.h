#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "worker/engine/device/group.h"
#include "worker/engine/parallel/layout.h"
#include "worker/engine/parallel/tree_sum.h"

namespace ballast {

// Finishes the fixed tree over the replicas, from the partial sums that the workers hold.
//
// An all-to-all hands each worker one slice of everyone's partial sums, it finishes the tree for
// that slice, and an all-gather returns the whole. With several workers in each of several nodes,
// that happens in two stages, so that only a node's sums cross the network:
//
//   scatter in the node, scatter between nodes, gather between nodes, gather in the node.
//
// Two workers with one sum each just swap them, which is as many bytes in one exchange.
//
// For sharded state, one all-to-all takes the gathers' place, and brings each worker its parts
// only.
class TreeAllReduce {
 public:
  static constexpr int kMostCollectives = 4;

  // One vector's way through the collectives. All workers must advance their sums in one order.
  class Sum {
   public:
    // Awaits the collective in flight, and issues the next. The back end's all-reduce needs no
    // help, and is left alone.
    void Advance();
    bool has_issued_all() const { return steps_.empty(); }
    // Once it has issued all.
    const at::Tensor& Await();

   private:
    friend class TreeAllReduce;

    void AwaitCollective();

    // Each works on `values_`, and may issue a collective.
    std::vector<std::function<void(Sum&)>> steps_;
    std::vector<at::Tensor> values_;
    Group::Pending pending_;
    bool is_all_reduce_ = false;
    // What remains to be done once that has ended.
    std::function<void(Sum&)> finish_;
  };

  // With `fast`, the workers' sums are added by the back end's all-reduce, in an order of its own.
  TreeAllReduce(const Layout& layout, Group& group, bool fast);

  // How many partial sums this worker holds.
  size_t partials() const { return covers_[layout_.rank].size(); }

  // Issues the first collective. The vectors' length is a multiple of the number of workers.
  //
  // `deliveries` has each worker's parts, in rising order, and its result is those end to end. If
  // it is empty, all get the whole. It must outlive the sum.
  using Deliveries = std::vector<std::vector<Range>>;
  Sum Start(std::vector<at::Tensor> partials, const Deliveries& deliveries = {}) const;

 private:
  // By worker, the part of the vector that it holds before and after a scatter.
  struct Stage {
    std::vector<Range> wide;
    std::vector<Range> narrow;
    // Those that this worker exchanges with, itself among them.
    Range peers;
    // By worker, the subtrees that it has sums of before.
    const std::vector<std::vector<Subtree>>* covers;
  };

  std::vector<Stage> Stages(int64_t length) const;
  void Swap(Sum& sum) const;
  void Scatter(const Stage& stage, Sum& sum) const;
  void Gather(const Stage& stage, Sum& sum) const;
  void Deliver(const Stage& stage, const Deliveries& deliveries, Sum& sum) const;

  const Layout layout_;
  Group& group_;
  const bool fast_;
  // All by worker: its subtrees, its node's workers, and their subtrees together.
  std::vector<std::vector<Subtree>> covers_;
  std::vector<Range> nodes_;
  std::vector<std::vector<Subtree>> node_covers_;
  // By worker, which slice of the sum it finishes. Empty unless there are two stages.
  std::vector<int> slices_;
};

}  // namespace ballast
