#include "worker/engine/session/call_header.h"

#include <format>
#include <numeric>

#include "worker/engine/device/bytes.h"
#include "worker/interface/errors.h"

namespace ballast {
namespace {

std::string Describe(const CallHeader& header) {
  if (header.kind == CallHeader::Kind::kBoundary) {
    return std::format("had {} after step {}", header.stop ? "left its loop" : "made its last call",
                       header.step);
  }
  if (header.kind == CallHeader::Kind::kRead) {
    return std::format("had begun step {}", header.step + 1);
  }
  std::string call = header.kind == CallHeader::Kind::kBackward ? "backward" : "share a value";
  if (header.kind == CallHeader::Kind::kPredict) {
    call = std::format("predict over {} samples", header.samples);
  }
  if (header.kind == CallHeader::Kind::kExchange) {
    call = header.samples == 0 ? "take the norm of sharded gradients"
                               : "step an optimizer, or swap in the moving average";
  }
  return std::format("was in call {} of step {}, to {}", header.calls + 1, header.step + 1, call);
}

CallHeader Merge(const std::vector<std::string>& messages, const std::vector<int>& ranks) {
  const auto all = DecodeEach<CallHeader>(messages);
  const auto name = [&](int index) { return std::format("rank {}", ranks[index]); };
  CallHeader merged = all[0];
  for (int rank = 1; rank < std::ssize(all); ++rank) {
    const CallHeader& each = all[rank];
    if (each.kind != merged.kind || each.step != merged.step || each.calls != merged.calls ||
        each.samples != merged.samples) {
      throw PermanentError(std::format(
          "the workers' loops differ: {} {}, while {} {}. In a step, every worker must make the "
          "same number of backward and predict calls, in the same order. Do not let one depend on "
          "`is_main`, the clock or anything else that is a worker's own",
          name(0), Describe(all[0]), name(rank), Describe(each)));
    }
    if (each.signature != merged.signature) {
      throw PermanentError(std::format(
          "after step {}, {} and {} differ in which parameters are frozen, or in a tensor's shape. "
          "Make such a change on every worker, not under `is_main`",
          each.step, name(0), name(rank)));
    }
    merged.votes |= each.votes;
    merged.metric_names_differ |= each.metric_names != merged.metric_names;
    merged.stop |= each.stop;
    merged.evaluated |= each.evaluated;
  }
  return merged;
}

}  // namespace

CallHeader ExchangeHeaders(const CallHeader& mine, Group& group) {
  std::vector<int> ranks(group.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return Merge(group.GatherEqual(Encode(mine))(), ranks);
}

void CheckHeaderSoon(const CallHeader& mine, Group& group, const std::vector<int>& ranks) {
  if (group.size() == 1) return;
  group.BeforeNext([all = group.GatherEqual(Encode(mine)), ranks] { Merge(all(), ranks); });
}

}  // namespace ballast
