#include "server/launch/launcher.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <unistd.h>

#include <numeric>

#include "ballast/v1/job_service.grpc.pb.h"
#include "common/proto.h"
#include "common/status.h"
#include "common/text.h"
#include "server/core/job.h"
#include "server/launch/election.h"
#include "server/launch/run_coordinator.h"
#include "server/launch/run_node.h"
#include "server/launch/run_views.h"
#include "server/launch/stop_requests.h"
#include "server/launch/watchdog.h"
#include "spec/changes.h"
#include "spec/defaults.h"

namespace ballast {
namespace {

constexpr absl::Duration kTickPeriod = absl::Milliseconds(50);
// For the expected nodes, so that the job starts once and not for each.
constexpr absl::Duration kGatherTime = absl::Seconds(30);
constexpr absl::Duration kLongestPoll = absl::Seconds(2);
constexpr absl::Duration kPausePeriod = absl::Seconds(1);
// After the grace, for the last writes.
constexpr absl::Duration kTimeToExit = absl::Seconds(15);

bool SameSpec(const v1::JobSpec& one, const v1::JobSpec& other) {
  return CanonicalBytes(one) == CanonicalBytes(other);
}

bool HasSucceeded(const RunState& state, const v1::JobSpec& spec) {
  return state.job().state() == v1::JOB_STATE_SUCCEEDED && SameSpec(state.attempt_spec(), spec);
}

absl::Status AsNodesTrouble(const absl::Status& status) {
  return status.ok() ? status : absl::UnavailableError(status.message());
}

// Of the errors of the run's directory, only a refusal is sure to meet every node.
absl::Status JudgeDirectoryError(const absl::Status& status) {
  const bool is_refusal = absl::IsFailedPrecondition(status) || absl::IsDataLoss(status) ||
                          absl::IsUnimplemented(status);
  return is_refusal ? status : AsNodesTrouble(status);
}

// The loop of one node. Each turn reads the run's newest entry and acts on that alone, so a node
// may become the coordinator, or stop being it, between any two turns.
class Launcher {
 public:
  Launcher(const LaunchOptions& options, RunDirectory directory, RunSecrets secrets, RunEntry entry,
           const std::optional<SlurmJob>& slurm, RunNode& node, const StopRequests& requests,
           Watchdog& watchdog)
      : options_(options),
        directory_(std::move(directory)),
        secrets_(std::move(secrets)),
        nodes_(options.nodes.value_or(slurm ? slurm->nodes : 1)),
        shares_output_(slurm && slurm->nodes > 1),
        node_(node),
        requests_(requests),
        watchdog_(watchdog),
        entry_(std::move(entry)),
        attempt_(state().attempt() + 1),
        first_progress_(Progress()),
        events_{state().events().next_segment(), state().events().tail().events_size()} {
    if (slurm) slurm_.emplace(*slurm, node.scratch());
  }

  absl::StatusOr<LaunchResult> Run() {
    absl::Status status = Poll();
    for (; status.ok() && !JobHasStopped() && !HasLeft(); status = Poll())
      absl::SleepFor(kTickPeriod);
    node_.agent().Stop();
    node_.agent().SendFinalReport();
    const bool led = coordinator_ != nullptr;
    if (led) Refresh().IgnoreError();
    Show();
    coordinator_.reset();
    RETURN_IF_ERROR(status);
    LaunchResult result{.shows_job = led || !shares_output_};
    // Or it would be an earlier attempt's result.
    if (!NeedsStart()) result.job = ViewRun(state());
    if (led && HasSucceeded(state(), options_.spec) && Progress() == first_progress_) {
      Say("the job took no step in this launch: it had reached its end before");
    }
    if (led && options_.requeue) Requeue();
    return result;
  }

 private:
  const RunState& state() const { return entry_.state; }
  const JobRecord& job() const { return state().job(); }

  // It rises when an allocation has been of use.
  int64_t Progress() const {
    return IsPlainScript(options_.spec) ? job().generation().number() : SavedStep(job());
  }

  // Whether the job has yet to be submitted or resumed for this launch.
  bool NeedsStart() const {
    return !state().has_job() || !SameSpec(state().attempt_spec(), options_.spec) ||
           (state().attempt() < attempt_ && !HasSucceeded(state(), options_.spec));
  }

  bool JobHasStopped() const { return !IsActive(job()) && (!NeedsStart() || WantsPause()); }

  bool WantsPause() const {
    return requests_.expiring() || requests_.interrupted() || out_of_time_;
  }

  // A coordinator that is leaving stays for the other nodes that are, so that they can save.
  bool HasLeft() {
    if (!node_.draining()) return false;
    leave_deadline_ = std::min(leave_deadline_, absl::Now() + options_.grace);
    if (absl::Now() > leave_deadline_) return true;
    if (!node_.agent().idle()) return false;
    return coordinator_ == nullptr ||
           std::ranges::none_of(job().workers(), [&](const WorkerRecord& worker) {
             return state().nodes().at(worker.node()).node().state() == v1::NODE_STATE_DRAINING;
           });
  }

  absl::Status Poll() {
    RETURN_IF_ERROR(AsNodesTrouble(node_.CheckAgent()));
    if (coordinator_ == nullptr && absl::Now() >= next_poll_) RETURN_IF_ERROR(Follow());
    if (coordinator_ != nullptr) {
      if (const absl::Status held = Refresh(); !held.ok()) {
        Say(absl::StrCat(node_.name(), " is no longer the coordinator: ", held.message()));
        node_.forwarder().SetTarget("");
        coordinator_.reset();
        return absl::OkStatus();
      }
      RETURN_IF_ERROR(Lead());
    }
    if (WantsPause()) Pause();
    Show();
    return absl::OkStatus();
  }

  absl::Status Refresh() {
    const int64_t before = entry_.number;
    absl::Status status = coordinator_ != nullptr ? coordinator_->writer().Refresh(entry_)
                                                  : directory_.Refresh(entry_);
    // Even an error is an answer. The coordinator's is its newest write.
    if (coordinator_ == nullptr || entry_.number > before) watchdog_.Reset();
    RETURN_IF_ERROR(status);
    if (coordinator_ != nullptr) last_success_ = absl::Now();
    // A launch that is about to be refused must not join the other's job meanwhile.
    const Lease& lease = state().lease();
    node_.forwarder().SetTarget(SameSpec(lease.spec(), options_.spec) ? lease.address() : "");
    // The job runs as this launch would have started it.
    if (job().target() == v1::JOB_STATE_RUNNING &&
        SameSpec(state().attempt_spec(), options_.spec)) {
      attempt_ = state().attempt();
    }
    return status;
  }

  // The turn of a node that is not the coordinator.
  absl::Status Follow() {
    const absl::Time contact = node_.agent().last_contact();
    const absl::Duration timeout = options_.heartbeat_timeout;
    const bool calm = absl::Now() - contact < timeout / 3 && !WantsPause();
    next_poll_ = absl::Now() + std::min(timeout / (calm ? 5 : 20), kLongestPoll);
    if (const absl::Status read = Refresh(); !read.ok()) return Endure(read);
    if (JobHasStopped()) return absl::OkStatus();

    if (election_ == nullptr) election_ = std::make_unique<Election>(directory_, node_.name());
    const Lease& lease = state().lease();
    std::optional<std::string> reason = election_->Observe(entry_, contact, absl::Now());
    if (lease.id() == own_lease_id_ && !reason) reason = "";
    if (reason)
      return node_.draining() && node_.agent().idle() ? absl::OkStatus() : TakeOver(*reason);
    if (!election_->holder_is_alive()) return absl::OkStatus();
    last_success_ = absl::Now();
    RETURN_IF_ERROR(CheckSameJob(lease));
    if (election_->silence() > timeout) HandleCut(lease);
    return absl::OkStatus();
  }

  absl::Status CheckSameJob(const Lease& lease) const {
    if (SameSpec(lease.spec(), options_.spec)) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s is in use by a launch on %s with other settings: here %s. Stop that one first, or give "
        "another --dir",
        directory_.uri(), lease.node(),
        absl::StrJoin(ListChanges(lease.spec(), options_.spec), "; ",
                      [](std::string* text, const auto& each) { *text += each.description; })));
  }

  void HandleCut(const Lease& lease) {
    SayOnce(
        absl::StrFormat("%s cannot reach the coordinator on %s at %s, and keeps trying. If that "
                        "is the wrong network, give --interface",
                        node_.name(), lease.node(), lease.address()));
    // The job goes on without its workers, which must not go on saving beside it.
    const auto own = state().nodes().find(node_.name());
    if (own != state().nodes().end() && own->second.node().state() == v1::NODE_STATE_LOST &&
        absl::Now() - node_.agent().last_contact() > options_.heartbeat_timeout) {
      node_.agent().KillWorkers();
    }
    // Nobody would hear of the pause, so the workers must save by themselves.
    if (WantsPause()) node_.Drain();
  }

  // Workers train on through a failure of the directory.
  absl::Status Endure(const absl::Status& failure) {
    SayOnce(absl::StrCat(failure.message(), "; trying again"));
    if (WantsPause()) node_.Drain();
    const absl::Time last_news = std::max(last_success_, node_.agent().last_contact());
    return absl::Now() - last_news > options_.patience ? AsNodesTrouble(failure) : absl::OkStatus();
  }

  absl::Status TakeOver(const std::string& reason) {
    Lease lease;
    lease.set_id(own_lease_id_ = RandomHex(16));
    lease.set_node(node_.name());
    lease.set_address(node_.address());
    lease.set_timeout_seconds(absl::ToDoubleSeconds(options_.heartbeat_timeout));
    *lease.mutable_spec() = options_.spec;
    auto started = RunCoordinator::TakeOver(
        {directory_, secrets_, lease, node_.scratch(), options_.patience}, entry_);
    if (absl::IsAborted(started.status())) return absl::OkStatus();
    if (absl::IsUnavailable(started.status())) return Endure(started.status());
    RETURN_IF_ERROR(AsNodesTrouble(started.status()));
    coordinator_ = *std::move(started);
    election_.reset();
    Say(absl::StrCat(node_.name(), " is the coordinator", reason.empty() ? "" : ", because ",
                     reason));
    return absl::OkStatus();
  }

  // The turn of the coordinator's node.
  absl::Status Lead() {
    RETURN_IF_ERROR(AsNodesTrouble(coordinator_->DiskFailure()));
    if (slurm_ && !out_of_time_) {
      const absl::Time end = slurm_->EndTime();
      out_of_time_ = end != absl::InfiniteFuture() &&
                     absl::Now() > end - TimeToSave(state(), end - start_time_);
      if (out_of_time_) Say("the allocation ends in " + HumanDuration(end - absl::Now()));
    }
    if (WantsPause() || node_.draining()) return absl::OkStatus();
    const std::vector<int> slots = coordinator_->SlotsByNode();
    const int total = std::accumulate(slots.begin(), slots.end(), 0);
    if (!NeedsStart()) {
      if (job().has_training() && total > Replicas(job())) {
        SayOnce(absl::StrCat("the job has ", Count(Replicas(job()), "replica"),
                             ", so it uses at most that many slots. The others are spares"));
      }
      return absl::OkStatus();
    }
    if (IsActive(job())) {
      // The last launch was killed, and this one has other settings.
      if (job().target() == v1::JOB_STATE_RUNNING) coordinator_->PauseJob(job().id()).IgnoreError();
      return absl::OkStatus();
    }
    if (std::ssize(slots) < nodes_) {
      if (absl::Now() < start_time_ + kGatherTime) return absl::OkStatus();
      SayOnce(absl::StrFormat("starting with %d of %d nodes. Each needs the same `ballast launch`",
                              slots.size(), nodes_));
    }
    if (state().has_job() && !SameSpec(state().attempt_spec(), options_.spec)) {
      SayOnce(
          absl::StrFormat("%s has a job at step %d, which goes on with these settings. For a new "
                          "run, give another --dir",
                          directory_.uri(), SavedStep(job())));
    }
    const auto notes = coordinator_->StartJob(
        state(), std::ssize(slots) == nodes_ ? total : nodes_ * node_.slots());
    if (absl::IsUnavailable(notes.status())) return absl::OkStatus();  // The lease is lost.
    RETURN_IF_ERROR(notes.status());
    for (const std::string& note : *notes) Say("note: " + note);
    Refresh().IgnoreError();
    return absl::OkStatus();
  }

  void Pause() {
    if (job().target() != v1::JOB_STATE_RUNNING || absl::Now() < next_pause_) return;
    next_pause_ = absl::Now() + kPausePeriod;
    if (ShowsJob()) {
      SayOnce(requests_.interrupted() ? "pausing; Ctrl-C again stops waiting for that" : "pausing");
    }
    v1::PauseJobRequest request;
    request.set_job(job().id());
    v1::JobService::Stub stub(node_.coordinator().channel());
    // The pause goes ahead although the call does not wait for it, and the next entries show it.
    node_.coordinator()
        .Call(stub, &v1::JobService::Stub::PauseJob, request, kPausePeriod)
        .IgnoreError();
  }

  void Requeue() {
    if (!slurm_ || requests_.interrupted()) return;
    const bool over = !NeedsStart() && job().target() != v1::JOB_STATE_RUNNING &&
                      job().target() != v1::JOB_STATE_PAUSED;
    // Other nodes may still be saving, and the last of them will do this.
    const bool in_use = !job().workers().empty() && absl::Now() < leave_deadline_;
    const bool expired = out_of_time_ || requests_.expiring();
    if (over || in_use || !(expired || requests_.leave())) return;
    if (!slurm_->IsBeingPreempted()) {
      if (!expired) return;
      if (Progress() <= first_progress_) {
        Say("not requeued, because the job took no step in this allocation. Give it more time");
        return;
      }
    }
    Say(absl::StrCat("requeueing, to go on from step ", SavedStep(job())));
    if (const absl::Status status = slurm_->Requeue(); !status.ok())
      Say(std::string(status.message()));
  }

  bool ShowsJob() const { return coordinator_ != nullptr || !shares_output_; }

  void Show() {
    if (std::exchange(shown_, entry_.number) == entry_.number || !state().has_job()) return;
    directory_
        .ReadHistory(kEventHistory, state().events(), events_,
                     [&](const Segment& news) {
                       if (!ShowsJob()) return;
                       for (const v1::Event& event : news.events()) options_.on_event(event);
                     })
        .IgnoreError();
    if (ShowsJob()) options_.on_progress(ViewRun(state()));
  }

  void Say(const std::string& text) const { options_.say(text); }

  void SayOnce(const std::string& text) {
    if (said_.insert(text).second) Say(text);
  }

  const LaunchOptions& options_;
  const RunDirectory directory_;
  const RunSecrets secrets_;
  const int nodes_;
  // Slurm sends every node's output to one file.
  const bool shares_output_;
  const absl::Time start_time_ = absl::Now();
  RunNode& node_;
  const StopRequests& requests_;
  Watchdog& watchdog_;
  std::optional<Slurm> slurm_;

  RunEntry entry_;
  // The attempt whose end is this launch's result.
  int64_t attempt_;
  const int64_t first_progress_;
  HistoryCursor events_;
  int64_t shown_ = 0;
  std::set<std::string> said_;

  std::unique_ptr<Election> election_;
  std::string own_lease_id_ = "none";
  std::unique_ptr<RunCoordinator> coordinator_;
  bool out_of_time_ = false;

  absl::Time last_success_ = start_time_;
  absl::Time next_poll_ = start_time_;
  absl::Time next_pause_ = start_time_;
  absl::Time leave_deadline_ = absl::InfiniteFuture();
};

}  // namespace

absl::StatusOr<LaunchResult> Launch(const LaunchOptions& options) {
  ASSIGN_OR_RETURN(const std::optional<SlurmJob> slurm, SlurmJob::FromEnvironment());
  if (options.requeue && !slurm) {
    return absl::FailedPreconditionError("--requeue is for Slurm, and $SLURM_JOB_ID is not set");
  }
  StopRequests requests(options.grace + kTimeToExit, kExitUnfinished);
  const RunDirectory directory(options.directory);
  // A hard mount of NFS never fails. It waits.
  Watchdog watchdog(options.patience, [&] {
    options.say(
        absl::StrCat(directory.uri(), " has not answered for ", HumanDuration(options.patience)));
    _exit(kExitNodeUnusable);
  });
  RunEntry entry;
  RETURN_IF_ERROR(JudgeDirectoryError(directory.Refresh(entry)));
  if (HasSucceeded(entry.state, options.spec)) {
    return LaunchResult{.job = ViewRun(entry.state), .was_finished = true};
  }
  if (options.only_result) {
    return absl::FailedPreconditionError("this job has not finished in " + directory.uri());
  }
  const absl::StatusOr<RunSecrets> secrets = directory.Prepare();
  RETURN_IF_ERROR(JudgeDirectoryError(secrets.status()));
  const absl::StatusOr<std::unique_ptr<RunNode>> node =
      RunNode::Start(directory, *secrets,
                     {options.cpu_slots, options.interface, slurm, options.say, options.on_output});
  RETURN_IF_ERROR(AsNodesTrouble(node.status()));
  requests.SetHandler([&] { (*node)->Drain(); });
  // The result is known by then, and a late signal must not change it.
  const absl::Cleanup release_node = [&] { requests.SetHandler([] {}); };
  return Launcher(options, directory, *secrets, std::move(entry), slurm, **node, requests, watchdog)
      .Run();
}

}  // namespace ballast
