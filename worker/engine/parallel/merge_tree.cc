#include "worker/engine/parallel/merge_tree.h"

#include <algorithm>
#include <map>

namespace ballast {
namespace {

// The replicas under the node that is `span` wide and has this one.
Range NodeOf(const Layout& layout, int64_t replica, int64_t span) {
  const Range group = layout.GroupOf(static_cast<int>(replica));
  const int64_t begin = replica - ((replica - group.begin) % span);
  return {begin, std::min(begin + span, group.end)};
}

Range HostsOf(const Layout& layout, Range node) {
  return {layout.HostOf(static_cast<int>(node.begin)),
          layout.HostOf(static_cast<int>(node.end - 1)) + 1};
}

// Whether some worker lacks the first or the last child of a node that it shares with a neighbour.
bool AnyLacksAChild(const Layout& layout, int64_t child_span) {
  for (int worker = 1; worker < layout.workers; ++worker) {
    const int64_t border = layout.HostedBy(worker).begin;
    const Range node = NodeOf(layout, border, child_span * layout.fan_in);
    if (node.begin < border && node.size() > child_span) return true;
  }
  return false;
}

// `rows` has the nodes that the worker holds, and gets those of the next level.
MergeTree::Level PlanLevel(const Layout& layout, int64_t child_span, std::vector<Range>& rows) {
  // By first replica. Messages are in the order of the workers, and then of the replicas.
  std::map<int64_t, int> index;
  std::map<int64_t, std::vector<int>> sent;
  std::map<int64_t, std::vector<int64_t>> received;
  std::vector<Range> nodes;
  for (const Range row : rows) {
    index.emplace(row.begin, index.size());
    if (nodes.empty() || nodes.back().end <= row.begin) {
      nodes.push_back(NodeOf(layout, row.begin, child_span * layout.fan_in));
    }
  }
  for (const Range node : nodes) {
    const Range receivers = HostsOf(layout, node);
    for (int64_t child = node.begin; child < node.end; child += child_span) {
      const Range holders = HostsOf(layout, NodeOf(layout, child, child_span));
      for (int64_t receiver = receivers.begin; receiver < receivers.end; ++receiver) {
        if (holders.begin <= receiver && receiver < holders.end) continue;
        const int64_t sender = holders.begin + ((receiver - receivers.begin) % holders.size());
        if (sender == layout.rank) sent[receiver].push_back(index.at(child));
        if (receiver == layout.rank) received[sender].push_back(child);
      }
    }
  }

  MergeTree::Level level{.route = Route(layout.workers)};
  for (const auto& [receiver, own] : sent) {
    level.route.send[receiver] = std::ssize(own);
    level.sent.insert(level.sent.end(), own.begin(), own.end());
  }
  for (const auto& [sender, children] : received) {
    level.route.receive[sender] = std::ssize(children);
    for (const int64_t child : children) index.emplace(child, index.size());
  }
  for (const Range node : nodes) {
    std::vector<int>& children = level.nodes.emplace_back();
    for (int64_t child = node.begin; child < node.end; child += child_span) {
      children.push_back(index.at(child));
    }
  }
  rows = std::move(nodes);
  return level;
}

}  // namespace

MergeTree::MergeTree(const Layout& layout, const Layout::Wave& wave) {
  std::vector<Range> rows;
  rows.reserve(wave.replicas.size());
  for (const int replica : wave.replicas) rows.push_back({replica, replica + 1});
  for (int64_t span = 1; span < layout.group_size; span *= layout.fan_in) {
    levels.push_back(PlanLevel(layout, span, rows));
    levels.back().exchanges = wave.shared && AnyLacksAChild(layout, span);
  }
}

}  // namespace ballast
