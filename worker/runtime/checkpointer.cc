#include "worker/runtime/checkpointer.h"

#include <absl/strings/str_join.h>

#include <ranges>

#include "common/proto.h"
#include "common/text.h"
#include "spec/defaults.h"
#include "worker/runtime/convert.h"
#include "worker/runtime/restore.h"

namespace ballast {
namespace {

// A save that is due waits this long for the one before, once. After that it is put off.
constexpr absl::Duration kWaitForPrevious = absl::Seconds(1);
constexpr absl::Duration kCheckPeriod = absl::Milliseconds(20);

// While they wait for a save, workers tell each other so often how it stands: one of these two
// words, or why it has failed.
constexpr absl::Duration kAgreePeriod = absl::Milliseconds(200);
constexpr char kWriting[] = "writing";
constexpr char kWhole[] = "whole";
// How long training waits for a store that is in trouble.
constexpr absl::Duration kKeepPatience = absl::Minutes(1);
constexpr size_t kLongestCause = 500;
constexpr char kComparing[] = "comparing its state with its peers'";

}  // namespace

Checkpointer::Checkpointer(CoordinatorClient& coordinator, const Membership& membership,
                           TrainingState& state, Peers& peers, const v1::JoinResponse& job,
                           const std::string& platform)
    : coordinator_(coordinator),
      membership_(membership),
      state_(state),
      peers_(peers),
      folder_(job.checkpoint_folder()),
      guard_(coordinator, membership, state, peers, platform),
      saver_(coordinator, state, job),
      timer_(job.spec().checkpoint(), absl::Now()) {
  *details_.mutable_spec() = job.spec();
  details_.set_directory(job.directory());
  details_.set_platform(platform);
  for (const std::string& name : state.ParameterOrder()) details_.add_parameter_order(name);
  details_.mutable_progress()->set_dataset_size(state.dataset_size());
}

bool Checkpointer::RestoreNewest() {
  const std::optional<v1::Manifest> manifest =
      Restorer(coordinator_, membership_, state_, peers_, StartupTimeout(details_.spec()))
          .RestoreNewest(folder_);
  if (manifest) unsent_.assign(manifest->unsent_points().begin(), manifest->unsent_points().end());
  return manifest.has_value();
}

void Checkpointer::Entered() {
  DropPending();
  for (const v1::Point& point : std::exchange(unsent_, {})) coordinator_.Record(point);
  keep_ = KeepPolicy(details_.spec().checkpoint(), membership_.generation);
  // The loss may have cut a save short, and there are now fewer copies of the state in memory.
  if (membership_.generation.recovery()) timer_.Insist();
}

void Checkpointer::WarnOfMissingScore() {
  const std::string& metric = details_.spec().checkpoint().keep_best().metric();
  const Progress& progress = state_.progress();
  const bool comes_with_evaluations = metric.starts_with("eval_") || !progress.fresh.empty();
  if (metric.empty() || (comes_with_evaluations && !progress.evaluated) ||
      progress.metrics.contains(metric) || progress.step == 0 ||
      std::exchange(score_missed_, true)) {
    return;
  }
  coordinator_.Notify(
      v1::EVENT_KIND_WARNING,
      absl::StrCat("checkpoint.keep_best: the job has no metric ", metric, ". It has ",
                   absl::StrJoin(std::views::keys(progress.metrics), ", ")));
}

void Checkpointer::StalledSince(absl::Time start) {
  const absl::Duration time = absl::Now() - start;
  timer_.Stalled(time);
  stall_ += time;
}

void Checkpointer::AwaitCopy() {
  const absl::Time start = absl::Now();
  saver_.AwaitCopy();
  StalledSince(start);
}

SaveId Checkpointer::IdNow() const {
  return {membership_.generation.number(), state_.progress().step};
}

std::string Checkpointer::UriNow() const { return IdNow().Uri(folder_); }

// For a save that is due. Returns whether the saver is idle.
bool Checkpointer::AwaitPrevious() {
  const absl::Time start = absl::Now();
  const bool idle =
      saver_.AwaitIdle(std::exchange(awaited_, true) ? absl::ZeroDuration() : kWaitForPrevious);
  stall_ += absl::Now() - start;
  return idle;
}

Votes Checkpointer::Vote(int64_t step, bool evaluated) {
  const v1::CheckpointPolicy& policy = details_.spec().checkpoint();
  if (policy.has_keep_best() && evaluated) timer_.Insist();
  Votes votes{.save = timer_.IsDueAfter(step, absl::Now())};
  votes.saving =
      !(votes.save && !pending_ ? AwaitPrevious() : saver_.AwaitIdle(absl::ZeroDuration()));
  const std::optional<std::string> trouble = saver_.trouble();
  if (trouble && !std::exchange(told_, true)) {
    votes.save_failed = true;
    coordinator_.Notify(v1::EVENT_KIND_WARNING, "a save failed, and training goes on: " + *trouble);
  }
  return votes;
}

void Checkpointer::ActOn(const Votes& votes) {
  bool saving = votes.saving;
  if (pending_) {
    ApprovePending();
    // It could not have ended before the vote.
    if (votes.save) saving = Contains(peers_.Gather(AwaitPrevious() ? kWhole : kWriting), kWriting);
  }
  if (votes.save_failed) {
    saver_.Abandon();
    timer_.Failed(absl::Now());
  }
  if (MustKeep(votes)) {
    SaveToKeep();
    return;
  }
  // A skipped step may be the first sign of a state that should not push out a good checkpoint.
  const bool save = votes.save && !saving && state_.progress().skipped_in_a_row == 0;
  // A worker that differs may be about to leave, and what it has added to the others would stay.
  if (save) {
    std::optional<StateSnapshot> snapshot = Compare(/*may_wait=*/!votes.regroup);
    Start(NewSave(), std::move(snapshot));
    return;
  }
  if (votes.regroup || IsComparisonDue()) Compare();
  if (votes.save) timer_.Insist();
}

v1::Progress Checkpointer::ProgressNow() const {
  const Progress& progress = state_.progress();
  v1::Progress saved = ToProto(progress, details_.progress().dataset_size());
  // A score of an earlier step says nothing of this one.
  const std::string& metric = details_.spec().checkpoint().keep_best().metric();
  if (!progress.fresh.empty() && !Contains(progress.fresh, metric)) {
    saved.mutable_metrics()->erase(metric);
  }
  return saved;
}

// It comes before every save. Returns the snapshot that it has compared, if that is still of the
// state. With `may_wait` it can leave the comparison pending, and a save of that snapshot must then
// start.
std::optional<StateSnapshot> Checkpointer::Compare(bool may_wait) {
  peers_.ListShards();
  if (membership_.size() == 1) return std::nullopt;
  const absl::Time start = absl::Now();
  coordinator_.SetActivity(kComparing, StepTimeout(details_.spec()));
  std::optional<StateSnapshot> snapshot = state_.Save();
  const StateCheck check = guard_.BeginCheck(*snapshot);
  if (may_wait && check.can_wait()) {
    pending_.emplace(check);
  } else if (guard_.Reconcile(check, *snapshot)) {
    snapshot.reset();
  }
  stall_ += absl::Now() - start;
  return snapshot;
}

bool Checkpointer::CompareNow() {
  AwaitCopy();
  DropPending();  // Its snapshot may have the difference too.
  return !Compare().has_value();
}

// Parameters are compared in every step. This is for what they do not show at once.
bool Checkpointer::IsComparisonDue() const {
  const int64_t interval = AuditInterval(membership_.generation.training());
  const int64_t step = state_.progress().step;
  return interval > 0 && step > 0 && step % interval == 0;
}

void Checkpointer::ApprovePending() {
  if (!pending_) return;
  const absl::Time start = absl::Now();
  coordinator_.SetActivity(kComparing, StepTimeout(details_.spec()));
  const bool differs = pending_->Finish(saver_.AwaitFingerprints()).has_value();
  StalledSince(start);
  if (differs) {
    CompareNow();
    return;
  }
  saver_.Approve();
  pending_.reset();
}

void Checkpointer::DropPending() {
  if (!pending_) return;
  pending_.reset();
  saver_.Abandon();
  timer_.Insist();
}

// The first worker decides: a score comes from the program, and need not be the same on all.
bool Checkpointer::MustKeep(const Votes& votes) {
  const Progress& progress = state_.progress();
  const bool may_be_best =
      details_.spec().checkpoint().has_keep_best() && (votes.save || progress.evaluated);
  if (!may_be_best && !keep_.IsMilestone(progress.step)) return false;
  std::string mine = keep_.MustSave(ProgressNow(), votes.save) ? kWriting : "";
  // The generation before may have saved it too late for the coordinator to tell this one.
  if (kept_step_ == progress.step) mine = kWhole;
  const std::vector<std::string> all = peers_.Gather(mine);
  if (!Contains(all, kWhole)) return all[0] == kWriting;
  keep_.Saved(ProgressNow());
  return false;
}

// Training waits for it. If it went on, a worker that died would take its share of this step along.
void Checkpointer::SaveToKeep() {
  const int64_t step = state_.progress().step;
  Compare();
  const absl::Duration before = stall_;
  const absl::Time start = absl::Now();
  const std::optional<std::string> failure = AwaitSave();
  stall_ = before + (absl::Now() - start);
  if (!failure) {
    keep_.Saved(ProgressNow());
    kept_step_ = step;
    return;
  }
  timer_.Failed(absl::Now());
  v1::Notice notice;
  notice.mutable_missed_checkpoint()->set_step(step);
  notice.mutable_missed_checkpoint()->set_cause(ValidUtf8(failure->substr(0, kLongestCause)));
  // Every worker tells, so that the news does not die with one.
  coordinator_.Notify(
      v1::EVENT_KIND_WARNING,
      absl::StrCat("step ", step, " was to be kept, and could not be saved: ", *failure), notice);
}

// Saves the state as it is now. All workers return at once, with the same cause if it has failed.
std::optional<std::string> Checkpointer::AwaitSave() {
  coordinator_.SetActivity("saving a checkpoint to keep", absl::InfiniteDuration());
  if (!saver_.AwaitIdle(kWaitForPrevious)) saver_.Abandon();
  const absl::Duration patience = std::min(kKeepPatience, SaveTimeout(details_.spec()));
  absl::Time give_up = absl::InfiniteFuture();
  for (bool started = false;;) {
    if (!started && saver_.AwaitIdle(absl::ZeroDuration())) {
      started = true;
      Start(NewSave());
    }
    const bool whole = saver_.AwaitIdle(kAgreePeriod) && started;
    const std::optional<std::string> trouble = saver_.trouble();
    membership_.cancellation->ThrowIfCancelled();  // That too leaves the saver idle.
    give_up = trouble ? std::min(give_up, absl::Now() + patience) : absl::InfiniteFuture();
    std::string mine = whole ? kWhole : kWriting;
    if (trouble && absl::Now() > give_up) mine = *trouble;

    const std::vector<std::string> all = peers_.Gather(mine);
    const auto failure = std::ranges::find_if(
        all, [](const std::string& each) { return each != kWhole && each != kWriting; });
    if (failure == all.end() && Contains(all, kWriting)) continue;
    saver_.Abandon();
    return Contains(all, kWhole) ? std::nullopt : std::optional(*failure);
  }
}

Saver::Save Checkpointer::NewSave() const {
  Saver::Save save{.id = IdNow(),
                   .rank = membership_.rank,
                   .workers = membership_.size(),
                   .details = details_,
                   .generation = membership_.generation,
                   .cancellation = membership_.cancellation};
  *save.details.mutable_progress() = ProgressNow();
  *save.details.mutable_spec()->mutable_training() = membership_.generation.training();
  save.commit.set_generation(membership_.generation.number());
  save.commit.set_verified_step(state_.progress().verified_step);
  return save;
}

void Checkpointer::Start(Saver::Save save, std::optional<StateSnapshot> snapshot) {
  const absl::Time start = absl::Now();
  if (!snapshot) snapshot = state_.Save();
  save.needs_approval = pending_.has_value();
  if (save.rank == 0) {
    save.details.set_program_state(std::move(snapshot->description));
    for (const std::string& reason : coordinator_.same_bits_ended_by()) {
      save.details.add_same_bits_ended_by(reason);
    }
    coordinator_.CopyUnsent(save.details);
    WarnOfMissingScore();
  }
  saver_.Start(std::move(save), *std::move(snapshot));
  timer_.Began(start);
  StalledSince(start);
  awaited_ = told_ = false;
}

void Checkpointer::SaveAndWait(bool finished) {
  if (membership_.generation.saves_nothing()) throw Dismissed();
  ApprovePending();
  Compare();
  Saver::Save save = NewSave();
  save.commit.set_parked(true);
  save.commit.set_finished(finished);
  const auto& saved = membership_.generation.checkpoints();
  bool started = !finished && !saved.empty() && saved.rbegin()->step() == state_.progress().step;
  if (started) {
    *save.commit.mutable_checkpoint() = *saved.rbegin();
    coordinator_.Commit(save.commit, nullptr);
  }
  coordinator_.SetActivity("saving", absl::InfiniteDuration());
  if (!saver_.AwaitIdle(kWaitForPrevious)) saver_.Abandon();

  bool failed = false;
  do {
    if (!started && saver_.AwaitIdle(absl::ZeroDuration())) {
      started = true;
      Start(save);
      coordinator_.SetActivity("saving, then waiting", absl::InfiniteDuration());
    }
    const std::optional<std::string> trouble = saver_.trouble();
    if (!trouble || std::exchange(failed, true)) continue;
    coordinator_.UpdateStatus([&](v1::WorkerStatus& status) {
      status.set_failed_save_generation(membership_.generation.number());
      status.set_failed_save_cause(ValidUtf8(*trouble));
      status.set_failed_save_was_final(finished);
    });
    told_ = true;
  } while (!coordinator_.AwaitNews(kCheckPeriod));
  if (failed) saver_.Abandon();
}

void Checkpointer::SaveAlone() {
  DropPending();
  if (!saver_.AwaitIdle(kWaitForPrevious)) saver_.Abandon();
  while (!saver_.AwaitIdle(kCheckPeriod)) {
    if (saver_.trouble()) return;
  }
  Saver::Save save = NewSave();
  save.id.lone_worker = coordinator_.worker();
  save.rank = 0;
  save.workers = 1;
  save.cancellation = std::make_shared<Cancellation>();
  Start(std::move(save));
  while (!saver_.AwaitIdle(kCheckPeriod) && !saver_.trouble()) {
  }
}

void Checkpointer::FinishWriting() {
  DropPending();
  coordinator_.SetActivity("finishing its share of a checkpoint", absl::InfiniteDuration());
  while (!saver_.AwaitIdle(kCheckPeriod) && !saver_.trouble()) {
  }
  coordinator_.Close();
  saver_.AwaitSweep();
}

}  // namespace ballast
