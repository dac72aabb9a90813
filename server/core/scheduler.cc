#include "server/core/scheduler.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <limits>
#include <ranges>
#include <span>
#include <unordered_map>

#include "common/proto.h"
#include "common/text.h"
#include "server/core/allocation.h"
#include "server/core/exclusions.h"
#include "server/core/job.h"
#include "server/core/tokens.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

// As a count of replicas: so many that each further worker is faster.
constexpr int kEverySlotHelps = 1 << 26;
constexpr size_t kUsualDepth = 32;

using Labels = std::map<std::string, std::string>;

struct Place : Berth {
  const v1::Node* host = nullptr;
  const v1::Slot* slot = nullptr;

  // A worker that has started NCCL may stay, and no other can.
  bool closed() const { return slot->device() == v1::DEVICE_GPU && !host->nccl_fault().empty(); }
};

struct Claim : Tenant {
  const JobRecord* job = nullptr;
  // For each of the job's workers. Null if its slot is out of service.
  std::vector<Place*> places;
  // Its owner's other jobs leave it too little of their token's slots.
  bool over_cap = false;

  // Its minimum alone is over its owner's cap.
  bool impossible() const { return quota != nullptr && min > quota->limit; }
};

size_t LargestPool(const Claim& claim) {
  size_t most = 0;
  for (const Pool* pool : claim.pools) most = std::max(most, pool->size());
  return most;
}

// Finds which of one owner's jobs wait for the cap. Jobs ahead that wait for the cluster count as
// if they ran, so that a long queue's reasons do not change whenever the cluster fills or empties.
void MarkOverCap(int cap, std::vector<Claim*>& claims) {
  std::ranges::sort(claims, Outranks);
  // What jobs of the priority at hand hold above their minimum. Only lower ones cannot take it.
  int surplus = 0;
  const Claim* previous = nullptr;
  for (Claim* claim : claims) {
    if (previous != nullptr && previous->priority > claim->priority)
      cap -= std::exchange(surplus, 0);
    previous = claim;
    if (claim->berths.empty() && std::cmp_less(LargestPool(*claim), claim->min)) continue;
    claim->over_cap = claim->berths.empty() && claim->min > cap;
    if (claim->over_cap) continue;
    cap -= claim->min;
    surplus += std::max(0, static_cast<int>(claim->berths.size()) - claim->min);
  }
}

// Whether a further worker would need NCCL to start where it cannot. A script restarts to grow, and
// a worker that has been alone has had no use for NCCL yet.
bool CannotGrow(const Claim& claim) {
  const v1::Generation& generation = claim.job->generation();
  return (IsPlainScript(claim.job->spec()) ||
          (generation.members_size() == 1 && !generation.recovery())) &&
         std::ranges::any_of(claim.berths, [](const Berth* berth) {
           return static_cast<const Place*>(berth)->closed();
         });
}

std::string NcclFault(const v1::Node& node) {
  return absl::StrCat("NCCL cannot start on ", node.name(), ": ", node.nccl_fault());
}

class Pass {
 public:
  explicit Pass(Draft& draft) : draft_(draft) {}

  // Looks at the first `depth` jobs of each queue. Changes nothing, and returns false, if those
  // behind them may be affected too.
  bool Run(size_t depth) {
    ListPlaces();
    size_t count = draft_.cluster().running_jobs().size();
    for (const auto& [kind, queue] : draft_.cluster().queues().all()) {
      count += Visible(queue, depth);
    }
    claims_.reserve(count);
    for (const auto& [serial, stored] : draft_.cluster().running_jobs()) {
      const JobRecord& job = draft_.Current(*stored);
      std::vector<Place*> places = Occupy(job);
      if (job.target() == v1::JOB_STATE_RUNNING) {
        AddClaim(job, std::move(places));
      } else if (IsFinishing(job)) {
        Pin(job, places);
      }
    }
    std::vector<const Claim*> last_seen;
    for (const auto& [kind, queue] : draft_.cluster().queues().all()) {
      const size_t visible = Visible(queue, depth);
      for (const auto& [rank, job] : queue | std::views::take(visible)) AddClaim(*job, {});
      if (queue.size() > visible) last_seen.push_back(&claims_.back());
    }
    std::vector<Tenant*> tenants;
    tenants.reserve(claims_.size());
    for (Claim& claim : claims_) tenants.push_back(&claim);
    Allocate(std::move(tenants));
    for (auto& [owner, cap] : caps_) MarkOverCap(cap.quota.limit, cap.claims);
    for (const Claim* claim : last_seen) {
      if (!claim->berths.empty() || claim->impossible() ||
          WaitReason(*claim) != claim->job->wait_reason()) {
        return false;
      }
    }
    for (const Claim& claim : claims_) {
      if (claim.job->target() != v1::JOB_STATE_RUNNING) continue;
      bool satisfied = false;
      if (!claim.places.empty() || !claim.berths.empty()) {
        AskToLeave(claim);
        satisfied = IsPlainScript(claim.job->spec()) ? PlaceScript(claim) : PlaceWorkers(claim);
      }
      Explain(claim, satisfied);
    }
    return true;
  }

 private:
  // MarkOverCap must see all the jobs that fit under a cap.
  size_t Visible(const Queues::Queue& queue, size_t depth) const {
    const int cap = SlotCap(draft_.cluster(), queue.begin()->second->owner()).value_or(0);
    return std::min(queue.size(), depth + cap);
  }

  void ListPlaces() {
    size_t slots = 0;
    for (const auto& [name, stored] : draft_.cluster().nodes()) {
      slots += draft_.Current(stored).node().slots_size();
    }
    places_.reserve(slots);
    by_node_.reserve(draft_.cluster().nodes().size());
    for (const auto& [name, stored] : draft_.cluster().nodes()) {
      const NodeRecord& node = draft_.Current(stored);
      if (node.drained() || node.node().state() != v1::NODE_STATE_READY) continue;
      const size_t first = places_.size();
      for (const v1::Slot& slot : node.node().slots()) {
        if (!slot.fault().empty()) continue;
        places_.push_back({{.node = static_cast<int>(by_node_.size())}, &node.node(), &slot});
      }
      by_node_[name] = std::span(places_).subspan(first);
    }
  }

  std::vector<Place*> Occupy(const JobRecord& job) {
    std::vector<Place*> places;
    if (job.workers().empty()) return places;
    held_[job.owner()] += job.workers_size();
    places.reserve(job.workers_size());
    for (const WorkerRecord& worker : job.workers()) {
      const auto node = by_node_.find(worker.node());
      const std::span<Place> own = node == by_node_.end() ? std::span<Place>() : node->second;
      const auto place = std::ranges::find_if(
          own, [&](const Place& each) { return each.slot->id() == worker.slot(); });
      places.push_back(place == own.end() ? nullptr : &*place);
      if (place != own.end()) place->occupied = true;
    }
    return places;
  }

  // By name, the pools on the nodes that the job selects and has not excluded.
  const std::map<std::string, Pool>& PoolsFor(const JobRecord& job) {
    const v1::JobSpec& spec = job.spec();
    const Labels selector(spec.node_selector().begin(), spec.node_selector().end());
    const std::set<std::string> excluded = ExcludedNodes(job, draft_.now());
    const auto [entry, is_new] = pools_.try_emplace({selector, spec.mix_gpu_models(), excluded});
    if (!is_new) return entry->second;
    for (Place& place : places_) {
      if (Selects(spec, *place.host)) {
        // The pool is made in any case, or the job would turn to another kind of slot.
        Pool& pool = entry->second[PoolName(*place.slot, spec)];
        if (excluded.contains(place.host->name())) continue;
        if (place.closed()) {
          closed_nodes_.try_emplace(&pool, place.host);
        } else {
          pool.push_back(&place);
        }
      }
    }
    return entry->second;
  }

  Pools ChoosePools(const JobRecord& job) {
    const std::map<std::string, Pool>& pools = PoolsFor(job);
    const bool any_gpu = pools.size() > pools.count(kCpuPool);
    const v1::Device device = job.spec().device();
    const bool wants_gpu = device == v1::DEVICE_GPU || (device != v1::DEVICE_CPU && any_gpu);
    Pools chosen;
    for (const auto& [name, pool] : pools) {
      if (job.pool().empty() ? wants_gpu == (name != kCpuPool) : name == job.pool()) {
        chosen.push_back(&pool);
      }
    }
    return chosen;
  }

  void AddClaim(const JobRecord& job, std::vector<Place*> places) {
    Claim& claim = claims_.emplace_back();
    claim.job = &job;
    claim.places = std::move(places);
    claim.priority = job.spec().priority();
    claim.ticket = job.ticket();
    claim.min = FewestWorkers(job);
    claim.max = MostWorkers(job);
    claim.replicas =
        IsPlainScript(job.spec()) ? kEverySlotHelps : std::max(Replicas(job), claim.max);
    // A script whose first ranks have ended needs only the slots that it still has.
    if (IsPlainScript(job.spec()) && job.generation().members_size() > job.workers_size() &&
        !job.workers().empty()) {
      claim.min = claim.max = job.workers_size();
    }
    claim.frozen = draft_.now() < FromTimestamp(job.start_after());
    claim.pools = ChoosePools(job);
    claim.berths.reserve(claim.places.size());
    for (int i = 0; i < job.workers_size(); ++i) {
      Place* place = claim.places[i];
      const WorkerRecord& worker = job.workers(i);
      if (place == nullptr || !IsStaying(worker) || claim.pools.empty()) continue;
      if (place->closed() && worker.state() != v1::WORKER_STATE_MEMBER) continue;
      place->owner = &claim;
      claim.berths.push_back(place);
    }
    if (CannotGrow(claim)) {
      claim.max = std::clamp(static_cast<int>(claim.berths.size()), claim.min, claim.max);
    }
    ApplyCap(claim);
  }

  // The rest of a program can neither be saved nor be timed, so nobody may count on its slots.
  void Pin(const JobRecord& job, const std::vector<Place*>& places) {
    Claim& claim = claims_.emplace_back();
    claim.job = &job;
    claim.priority = std::numeric_limits<int>::max();
    claim.ticket = -job.ticket();
    claim.frozen = true;
    for (int i = 0; i < job.workers_size(); ++i) {
      if (places[i] == nullptr || !job.workers(i).finishing()) continue;
      places[i]->owner = &claim;
      claim.berths.push_back(places[i]);
    }
    claim.min = claim.max = claim.replicas = static_cast<int>(claim.berths.size());
    ApplyCap(claim);
  }

  void ApplyCap(Claim& claim) {
    const std::optional<int> limit = SlotCap(draft_.cluster(), claim.job->owner());
    if (!limit) return;
    Cap& cap = caps_[claim.job->owner()];
    cap.quota.limit = *limit;
    cap.claims.push_back(&claim);
    claim.quota = &cap.quota;
    claim.max = claim.impossible() ? 0 : std::min(claim.max, *limit);
  }

  void AskToLeave(const Claim& claim) {
    const auto is_own = [&](const Place* place) {
      return place != nullptr && place->owner == &claim;
    };
    if (std::ranges::all_of(claim.places, is_own)) return;
    std::vector<int> leavers;
    std::string reason =
        claim.quota != nullptr && std::ssize(claim.berths) < MostWorkers(*claim.job)
            ? "to fit the slots that its owner's token allows"
            : "to fit the job's worker range";
    for (int i = 0; i < std::ssize(claim.places); ++i) {
      const WorkerRecord& worker = claim.job->workers(i);
      const Place* place = claim.places[i];
      if (!IsStaying(worker) || is_own(place)) continue;
      leavers.push_back(worker.id());
      if (place == nullptr) {
        reason = absl::StrCat("because ", worker.node(), " is being drained");
      } else if (place->closed() && worker.state() != v1::WORKER_STATE_MEMBER) {
        reason = "because " + NcclFault(*place->host);
      } else if (place->owner != nullptr) {
        reason = "for job " + static_cast<const Claim*>(place->owner)->job->spec().name();
      }
    }
    if (leavers.empty()) return;
    JobRecord& job = draft_.Edit(*claim.job);
    for (const int id : leavers) FindWorker(job, id)->set_leaving(true);
    draft_.Record(job, v1::EVENT_KIND_PREEMPTION,
                  absl::StrFormat("giving up %s %s", Count(std::ssize(leavers), "slot"), reason));
  }

  // How many workers can be placed for the job now. Slots that are still being given up count
  // against a cap too.
  int64_t Placeable(const Claim& claim) {
    const int64_t free = std::ranges::count(claim.berths, false, &Berth::occupied);
    if (claim.quota == nullptr) return free;
    return std::clamp<int64_t>(claim.quota->limit - held_[claim.job->owner()], 0, free);
  }

  // Returns whether the job now has its minimum.
  bool PlaceWorkers(const Claim& claim) {
    const auto staying = std::ranges::count_if(draft_.Current(*claim.job).workers(), IsStaying);
    std::vector<const Place*> free;
    for (const Berth* berth : claim.berths) {
      if (!berth->occupied) free.push_back(static_cast<const Place*>(berth));
    }
    free.resize(Placeable(claim));
    if (staying + std::ssize(free) < claim.min) return false;
    held_[claim.job->owner()] += static_cast<int>(free.size());
    for (const Place* place : free) {
      JobRecord& job = draft_.Edit(*claim.job);
      job.set_pool(PoolName(*place->slot, job.spec()));
      WorkerRecord& worker = *job.add_workers();
      worker.set_id(job.next_worker_id());
      job.set_next_worker_id(worker.id() + 1);
      worker.set_node(place->host->name());
      worker.set_slot(place->slot->id());
      worker.set_state(v1::WORKER_STATE_STARTING);
      *worker.mutable_place_time() = ToTimestamp(draft_.now());
    }
    if (!free.empty()) AssignRanks(draft_.Edit(*claim.job));
    return true;
  }

  // A script's group starts whole, so it stops in order to grow, and waits for all its slots.
  bool PlaceScript(const Claim& claim) {
    const auto& workers = draft_.Current(*claim.job).workers();
    const int64_t free = Placeable(claim);
    if (workers.empty()) return free == std::ssize(claim.berths) && PlaceWorkers(claim);
    if (!std::ranges::all_of(workers, IsStaying)) return false;
    if (free > 0 && free + workers.size() == std::ssize(claim.berths) &&
        std::ranges::none_of(workers, &WorkerRecord::done)) {
      JobRecord& job = draft_.Edit(*claim.job);
      for (WorkerRecord& worker : *job.mutable_workers()) worker.set_leaving(true);
      draft_.Record(job, v1::EVENT_KIND_NOTE,
                    "restarting on " + Count(std::ssize(claim.berths), "slot"));
    }
    return true;
  }

  std::string NoSuchSlots(const JobRecord& job) {
    if (places_.empty()) return "no node is ready. See `ballast nodes`";
    if (PoolsFor(job).empty()) return "no ready node has the labels in node_selector";
    if (!job.pool().empty()) {
      return absl::StrFormat(
          "the job keeps to its kind of slot (%s), and no ready node has one. To move it, pause it "
          "and resume it with another device or node_selector",
          job.pool());
    }
    return job.spec().device() == v1::DEVICE_GPU
               ? "the job has `device: gpu`, and no ready node has a GPU"
               : "the job has `device: cpu`, and no ready node has a CPU slot";
  }

  // It names nothing that changes from pass to pass, so a long queue causes no writes.
  std::string WaitReason(const Claim& claim) {
    if (claim.impossible()) return WhyOverCap(draft_.cluster(), *claim.job);
    if (claim.over_cap) {
      return absl::StrCat("needs more slots than ", claim.job->owner(), "'s token has left");
    }
    if (claim.frozen) return "waiting to retry after a failure";
    if (claim.pools.empty()) return NoSuchSlots(*claim.job);
    const size_t most = LargestPool(claim);
    const std::string needs = Count(claim.min, "slot");
    if (!claim.berths.empty()) return absl::StrCat("needs ", needs, ", which are being freed");
    std::string reason =
        std::cmp_less(most, claim.min)
            ? absl::StrFormat("needs %s, and the cluster has only %d that it can use", needs, most)
            : absl::StrCat("needs ", needs, ", which are held by jobs that are ahead of it");
    if (!ExcludedNodes(*claim.job, draft_.now()).empty()) {
      return absl::StrCat(reason, ". ", claim.job->excluded_nodes().rbegin()->reason());
    }
    for (const Pool* pool : claim.pools) {
      const auto closed = closed_nodes_.find(pool);
      if (closed != closed_nodes_.end())
        return absl::StrCat(reason, ". ", NcclFault(*closed->second));
    }
    return reason;
  }

  void Explain(const Claim& claim, bool satisfied) {
    const std::string reason = satisfied ? "" : WaitReason(claim);
    if (claim.impossible() && claim.job->workers().empty()) {
      // Its cap was lowered, and it has saved. No end of another job could let it start.
      JobRecord& job = draft_.Edit(*claim.job);
      job.mutable_failure()->Clear();
      job.mutable_failure()->set_cause(reason);
      EndJob(job, v1::JOB_STATE_FAILED, reason, draft_.now());
    } else if (reason != claim.job->wait_reason()) {
      draft_.Edit(*claim.job).set_wait_reason(reason);
    }
  }

  struct Cap {
    Quota quota;
    std::vector<Claim*> claims;
  };

  Draft& draft_;
  // Others point into this and into `claims_`, so each has all its room from the start.
  std::vector<Place> places_;
  std::unordered_map<std::string_view, std::span<Place>> by_node_;
  std::map<std::tuple<Labels, bool, std::set<std::string>>, std::map<std::string, Pool>> pools_;
  // For a pool that lacks a node's GPUs because NCCL cannot start there, the first such node.
  std::map<const Pool*, const v1::Node*> closed_nodes_;
  std::vector<Claim> claims_;
  // By owner.
  std::map<std::string, Cap> caps_;
  // By owner, the slots that their jobs have workers on.
  std::map<std::string, int> held_;
};

}  // namespace

void Schedule(Draft& draft) {
  for (size_t depth = kUsualDepth; !Pass(draft).Run(depth);) depth *= 8;
}

}  // namespace ballast
