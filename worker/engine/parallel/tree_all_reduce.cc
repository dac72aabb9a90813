#include "worker/engine/parallel/tree_all_reduce.h"

#include <ATen/ATen.h>

#include <map>
#include <numeric>

namespace ballast {
namespace {

Range Overlap(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// `vector` holds the range `held`.
at::Tensor PartOf(const at::Tensor& vector, Range held, Range part) {
  return vector.narrow(0, part.begin - held.begin, part.size());
}

// No copy, if they already lie one after another.
at::Tensor Joined(const std::vector<at::Tensor>& parts) {
  int64_t end = parts[0].storage_offset();
  for (const at::Tensor& part : parts) {
    if (!part.is_alias_of(parts[0]) || part.storage_offset() != end) return at::cat(parts);
    end += part.numel();
  }
  return parts[0].as_strided({end - parts[0].storage_offset()}, {1});
}

// Notes the additions that a TreeSum asks for, so that each level's can be made in one kernel.
struct DeferredSum {
  using Level = std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>;

  void operator+=(const DeferredSum& other) {
    height = std::max(height, other.height) + 1;
    (*levels)[height].first.push_back(value);
    (*levels)[height].second.push_back(other.value);
  }

  at::Tensor value;
  std::map<int, Level>* levels;
  int height = 0;
};

// By first leaf: the subtree, and its sum in parts, by where they begin.
using Arrivals = std::map<int64_t, std::pair<Subtree, std::map<int64_t, at::Tensor>>>;

at::Tensor InOrder(const std::map<int64_t, at::Tensor>& by_begin) {
  std::vector<at::Tensor> parts;
  parts.reserve(by_begin.size());
  for (const auto& [begin, part] : by_begin) parts.push_back(part);
  return Joined(parts);
}

std::vector<at::Tensor> SumArrivals(const Arrivals& arrivals, int leaves) {
  std::map<int, DeferredSum::Level> levels;
  TreeSum<DeferredSum> tree(leaves);
  for (const auto& [first, each] : arrivals) tree.Add(each.first, {InOrder(each.second), &levels});
  for (const auto& [height, level] : levels) at::_foreach_add_(level.first, level.second);
  std::vector<at::Tensor> sums;
  // Copies, so that the rest of what arrived is freed.
  for (const auto& partial : tree.Take()) sums.push_back(partial.sum.value.clone());
  return sums;
}

}  // namespace

void TreeAllReduce::Sum::AwaitCollective() {
  if (pending_) std::exchange(pending_, nullptr)();
  if (finish_) std::exchange(finish_, nullptr)(*this);
}

void TreeAllReduce::Sum::Advance() {
  if (!is_all_reduce_) AwaitCollective();
  if (steps_.empty()) return;
  const std::function<void(Sum&)> step = std::move(steps_.front());
  steps_.erase(steps_.begin());
  step(*this);
}

const at::Tensor& TreeAllReduce::Sum::Await() {
  AwaitCollective();
  return values_[0];
}

TreeAllReduce::TreeAllReduce(const Layout& layout, Group& group, bool fast)
    : layout_(layout), group_(group), fast_(fast && group.has_all_reduce()) {
  for (int worker = 0; worker < layout.workers; ++worker) {
    const Range node = nodes_.emplace_back(group.NodeOf(worker));
    const Range replicas{layout.HostedBy(static_cast<int>(node.begin)).begin,
                         layout.HostedBy(static_cast<int>(node.end - 1)).end};
    covers_.push_back(Cover(layout.HostedBy(worker), layout.replicas));
    node_covers_.push_back(Cover(replicas, layout.replicas));
  }
  if (nodes_[0].size() == layout.workers ||
      std::ranges::all_of(nodes_, [](Range node) { return node.size() == 1; })) {
    return;
  }
  // A worker's last slice lies in or near the one that it had in its node. So with equal nodes, it
  // exchanges with one worker of each other node.
  std::vector<int> order(layout.workers);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int worker) {
    const Range node = nodes_[worker];
    return (static_cast<double>(worker - node.begin) + 0.5) / static_cast<double>(node.size());
  });
  slices_.resize(layout.workers);
  for (int slice = 0; slice < layout.workers; ++slice) slices_[order[slice]] = slice;
}

std::vector<TreeAllReduce::Stage> TreeAllReduce::Stages(int64_t length) const {
  const std::vector<Range> whole(layout_.workers, Range{0, length});
  const Range everyone{0, layout_.workers};
  std::vector<Range> in_node;
  std::vector<Range> last;
  for (int worker = 0; worker < layout_.workers; ++worker) {
    in_node.push_back(SplitRange(length, nodes_[worker].size(), worker - nodes_[worker].begin));
    last.push_back(SplitRange(length, layout_.workers, slices_.empty() ? worker : slices_[worker]));
  }
  if (slices_.empty()) return {{whole, last, everyone, &covers_}};
  return {{whole, in_node, nodes_[layout_.rank], &covers_},
          {in_node, last, everyone, &node_covers_}};
}

TreeAllReduce::Sum TreeAllReduce::Start(std::vector<at::Tensor> partials,
                                        const Deliveries& deliveries) const {
  Sum sum;
  sum.values_ = std::move(partials);
  if (!deliveries.empty() && layout_.workers > 1) {
    const std::vector<Stage> stages = Stages(sum.values_[0].numel());
    for (const Stage& stage : stages) {
      sum.steps_.emplace_back([this, stage](Sum& each) { Scatter(stage, each); });
    }
    sum.steps_.emplace_back(
        [this, last = stages.back(), &deliveries](Sum& each) { Deliver(last, deliveries, each); });
    sum.Advance();
  } else if (layout_.workers == 1 || fast_) {
    for (size_t i = 1; i < sum.values_.size(); ++i) sum.values_[0] += sum.values_[i];
    sum.values_.resize(1);
    sum.is_all_reduce_ = true;
    if (layout_.workers > 1) sum.pending_ = group_.AllReduce(sum.values_[0]);
  } else if (layout_.workers == 2 && covers_[0].size() == 1 && covers_[1].size() == 1) {
    Swap(sum);
  } else {
    for (const Stage& stage : Stages(sum.values_[0].numel())) {
      sum.steps_.insert(sum.steps_.begin() + (std::ssize(sum.steps_) / 2),
                        {[this, stage](Sum& each) { Scatter(stage, each); },
                         [this, stage](Sum& each) { Gather(stage, each); }});
    }
    sum.Advance();
  }
  return sum;
}

void TreeAllReduce::Swap(Sum& sum) const {
  const at::Tensor theirs = at::empty_like(sum.values_[0]);
  std::vector<int64_t> splits(2, theirs.numel());
  splits[layout_.rank] = 0;
  sum.pending_ = group_.AllToAll(theirs, sum.values_[0], splits, splits);
  sum.finish_ = [theirs](Sum& each) { each.values_[0].add_(theirs); };
}

void TreeAllReduce::Scatter(const Stage& stage, Sum& sum) const {
  const int me = layout_.rank;
  std::vector<at::Tensor> parts;
  std::vector<int64_t> sent(layout_.workers);
  std::vector<int64_t> received(layout_.workers);
  for (int64_t peer = stage.peers.begin; peer < stage.peers.end; ++peer) {
    received[peer] =
        Overlap(stage.wide[peer], stage.narrow[me]).size() * std::ssize((*stage.covers)[peer]);
    const Range theirs = Overlap(stage.wide[me], stage.narrow[peer]);
    if (theirs.size() == 0) continue;
    for (const at::Tensor& each : sum.values_)
      parts.push_back(PartOf(each, stage.wide[me], theirs));
    sent[peer] = theirs.size() * std::ssize(sum.values_);
  }
  const at::Tensor outgoing = Joined(parts);
  parts.clear();
  sum.values_.clear();
  const at::Tensor incoming = outgoing.new_empty({std::reduce(received.begin(), received.end())});

  Arrivals arrivals;
  int64_t offset = 0;
  for (int64_t peer = stage.peers.begin; peer < stage.peers.end; ++peer) {
    const Range part = Overlap(stage.wide[peer], stage.narrow[me]);
    if (part.size() == 0) continue;
    for (const Subtree subtree : (*stage.covers)[peer]) {
      arrivals[subtree.first].first = subtree;
      arrivals[subtree.first].second[part.begin] = incoming.narrow(0, offset, part.size());
      offset += part.size();
    }
  }
  sum.pending_ = group_.AllToAll(incoming, outgoing, std::move(received), std::move(sent));
  sum.finish_ = [arrivals = std::move(arrivals), leaves = layout_.replicas](Sum& each) {
    each.values_ = SumArrivals(arrivals, leaves);
  };
}

void TreeAllReduce::Gather(const Stage& stage, Sum& sum) const {
  if (slices_.empty()) {
    const at::Tensor mine = sum.values_[0];
    sum.values_[0] = mine.new_empty({stage.wide[layout_.rank].size()});
    sum.pending_ = group_.AllGather(sum.values_[0], mine);
    return;
  }
  Deliveries deliveries;
  for (const Range wide : stage.wide) deliveries.push_back({wide});
  Deliver(stage, deliveries, sum);
}

void TreeAllReduce::Deliver(const Stage& stage, const Deliveries& deliveries, Sum& sum) const {
  const int me = layout_.rank;
  const at::Tensor mine = sum.values_[0];
  int64_t length = 0;
  for (const Range wanted : deliveries[me]) length += wanted.size();
  const at::Tensor incoming = sum.values_[0] = mine.new_empty({length});
  std::vector<at::Tensor> parts;
  std::vector<int64_t> sent(layout_.workers);
  std::vector<int64_t> received(layout_.workers);
  std::map<int64_t, at::Tensor> arrivals;
  int64_t offset = 0;
  for (int64_t peer = stage.peers.begin; peer < stage.peers.end; ++peer) {
    for (const Range wanted : deliveries[peer]) {
      const Range part = Overlap(stage.narrow[me], wanted);
      if (part.size() > 0) parts.push_back(PartOf(mine, stage.narrow[me], part));
      sent[peer] += part.size();
    }
    for (const Range wanted : deliveries[me]) {
      const Range part = Overlap(stage.narrow[peer], wanted);
      if (part.size() > 0) arrivals[part.begin] = incoming.narrow(0, offset, part.size());
      received[peer] += part.size();
      offset += part.size();
    }
  }
  sum.pending_ = group_.AllToAll(incoming, parts.empty() ? mine.new_empty({0}) : Joined(parts),
                                 std::move(received), std::move(sent));
  if (arrivals.empty()) return;
  sum.finish_ = [arrivals = std::move(arrivals)](Sum& each) { each.values_ = {InOrder(arrivals)}; };
}

}  // namespace ballast
