#include "worker/engine/session/elastic_group.h"

#include <algorithm>
#include <format>
#include <future>
#include <numeric>
#include <thread>

#include "worker/engine/device/bytes.h"
#include "worker/engine/session/rendezvous_store.h"

namespace ballast {
namespace {

constexpr double kDestroyGroupSeconds = 30;
constexpr double kLongestCollectiveSeconds = 240 * 3600;

using Seconds = std::chrono::duration<double>;

}  // namespace

ElasticGroup::ElasticGroup(const Device& device, Runtime& runtime, const JobInfo& job, Hooks hooks)
    : device_(device),
      runtime_(runtime),
      job_(job),
      hooks_(std::move(hooks)),
      settings_(job.settings),
      is_main_(job.first_worker == runtime.worker()) {}

Group* ElasticGroup::Acquire() {
  if (settled_) return all_.get();
  const Claim mine = hooks_.claim();
  if (all_ == nullptr && !orphaned_) {
    try {
      Enter();
    } catch (const Orphaned&) {
      orphaned_ = std::current_exception();
    }
  }
  if (!orphaned_) return Agree();
  // It can save what it has only at a boundary, and needs nobody to get there if it has all.
  if (mine.position.call == kBoundary || !mine.holds_all) std::rethrow_exception(orphaned_);
  if (part_ == nullptr) part_ = device_.Connect({});
  part_ranks_ = {generation_.rank};
  return part_.get();
}

void ElasticGroup::Enter() {
  runtime_.SetActivity("waiting for a generation", kForever);
  generation_ = runtime_.EnterNextGeneration();
  // That is the oldest member, so it stays the same one, with the files that it has opened.
  is_main_ = generation_.rank == 0;
  all_ranks_.resize(generation_.size());
  std::iota(all_ranks_.begin(), all_ranks_.end(), 0);
  all_ = Connect(all_ranks_, "all");
}

std::unique_ptr<Group> ElasticGroup::Connect(const std::vector<int>& ranks,
                                             const std::string& prefix) {
  // Its peers may be in the middle of a step or an evaluation, so this can take as long as those.
  runtime_.SetActivity("connecting to its peers", job_.startup_seconds);
  const Seconds last_resort(
      std::min(2 * (job_.startup_seconds + job_.step_seconds), kLongestCollectiveSeconds));
  std::vector<int> nodes;
  nodes.reserve(ranks.size());
  for (const int rank : ranks) nodes.push_back(generation_.nodes[rank]);
  return device_.Connect(
      {.rank = static_cast<int>(std::ranges::find(ranks, generation_.rank) - ranks.begin()),
       .size = static_cast<int>(ranks.size()),
       .nodes = std::move(nodes),
       .store = NewRendezvousStore(runtime_.OpenRendezvous(), prefix),
       .address = job_.address,
       .timeout = std::chrono::ceil<std::chrono::milliseconds>(last_resort),
       .cancellation = generation_.cancellation});
}

Group* ElasticGroup::Agree() {
  while (true) {
    const Claim mine = hooks_.claim();
    const auto claims = DecodeEach<Claim>(all_->GatherEqual(Encode(mine))());
    if (!hooks_.survey(claims)) continue;
    const std::vector<int> ahead =
        WhoGoesAhead(claims, generation_.suspended || !generation_.handing_over.empty());
    if (ahead.empty()) {
      DropPart();
      settings_ = generation_.settings;
      hooks_.settle(claims);
      settled_ = true;
      return all_.get();
    }
    const Position& position = claims[ahead[0]].position;
    const bool goes = std::ranges::count(ahead, generation_.rank) > 0;
    if (position.call != kBoundary && ahead != part_ranks_) {
      DropPart();
      part_ranks_ = ahead;
      ++parts_;
      if (goes) part_ = Connect(ahead, std::format("part{}", parts_));
    }
    if (!goes) {
      runtime_.SetActivity("waiting for its peers to end a step", job_.startup_seconds);
      continue;
    }
    if (position.call == kBoundary) return nullptr;
    // A call that others have made must be made again as they made it.
    if (std::ranges::max(claims, {}, &Claim::Version).position == position) {
      settings_ = generation_.settings;
    }
    return part_.get();
  }
}

bool ElasticGroup::AwaitNewsOfAbort() const {
  return (part_ != nullptr && part_->AwaitNewsOfAbort()) ||
         (all_ != nullptr && all_->AwaitNewsOfAbort());
}

void ElasticGroup::DropPart() {
  if (part_ != nullptr) hooks_.release();
  part_.reset();
  part_ranks_.clear();
}

void ElasticGroup::Leave() {
  // A worker that cannot get out of its group is killed.
  runtime_.SetActivity("leaving its group", std::min(kDestroyGroupSeconds, job_.step_seconds));
  hooks_.release();
  DropPart();
  all_.reset();
  settled_ = false;
  parts_ = 0;
}

void ElasticGroup::LeaveForGood() {
  hooks_.release();
  settled_ = false;
  std::promise<void> destroyed;
  const std::future<void> done = destroyed.get_future();
  std::thread([group = std::move(all_), destroyed = std::move(destroyed)]() mutable {
    group.reset();
    destroyed.set_value();
  }).detach();
  if (done.wait_for(Seconds(kDestroyGroupSeconds)) == std::future_status::timeout) {
    throw std::runtime_error("it hung while leaving its group");
  }
}

}  // namespace ballast
