#include "worker/run/checkpointer.h"

#include <format>

#include "common/text.h"
#include "spec/defaults.h"
#include "worker/run/convert.h"

namespace ballast {
namespace {

// A save that is due waits this long for the one before, once. After that it is put off.
constexpr absl::Duration kWaitForPrevious = absl::Seconds(1);
constexpr absl::Duration kCheckPeriod = absl::Milliseconds(20);

}  // namespace

Checkpointer::Checkpointer(Link& link, Staging& staging, const ModelState& state,
                           const v1::JoinResponse& job, const std::string& platform,
                           int64_t dataset_size)
    : link_(link),
      state_(state),
      timeout_(SaveTimeout(job.spec())),
      saver_(link, staging, job.checkpoint_folder(), timeout_, state.Tensors()),
      timer_(job.spec().checkpoint(), absl::Now()) {
  *details_.mutable_spec() = job.spec();
  details_.set_directory(job.directory());
  details_.set_platform(platform);
  details_.mutable_progress()->set_dataset_size(dataset_size);
}

void Checkpointer::Entered(const Membership& membership) {
  // The loss may have cut a save short, and there are now fewer copies of the state in memory.
  if (membership.generation.recovery()) timer_.Insist();
}

Votes Checkpointer::Vote() {
  Votes votes{.save = timer_.IsDueAfter(state_.progress.step + 1, absl::Now())};
  const bool wait = votes.save && !std::exchange(awaited_, true);
  votes.saving = !saver_.AwaitIdle(wait ? kWaitForPrevious : absl::ZeroDuration());
  const std::optional<std::string> trouble = saver_.trouble();
  if (trouble && !std::exchange(told_, true)) {
    votes.save_failed = true;
    link_.Notify(v1::EVENT_KIND_WARNING, "a save failed, and training goes on: " + *trouble);
  }
  return votes;
}

void Checkpointer::ActOn(const Votes& votes, const Membership& membership) {
  if (votes.save_failed) {
    saver_.Abandon();
    timer_.Failed(absl::Now());
  }
  if (!votes.save) return;
  // A skipped step may be the first sign of a state that should not push out a good checkpoint.
  if (votes.saving || state_.progress.skipped_in_a_row > 0) {
    timer_.Insist();
  } else {
    Start(NewSave(membership));
  }
}

Saver::Save Checkpointer::NewSave(const Membership& membership) const {
  Saver::Save save{.id = {membership.generation.number(), state_.progress.step},
                   .rank = membership.rank,
                   .workers = membership.size(),
                   .details = details_,
                   .alarm = membership.alarm};
  *save.details.mutable_progress() = ToProto(state_.progress, details_.progress().dataset_size());
  *save.details.mutable_spec()->mutable_training() = membership.generation.training();
  save.commit.set_generation(membership.generation.number());
  return save;
}

void Checkpointer::Start(Saver::Save save) {
  const absl::Time start = absl::Now();
  link_.Doing("copying its share of a checkpoint", timeout_);
  if (const std::optional<std::string> name = state_.FindNonFinite()) {
    throw PermanentError(std::format(
        "{} is not finite after step {}, so the state was not saved. Try a lower learning rate",
        *name, state_.progress.step));
  }
  saver_.Start(std::move(save));
  timer_.Began(absl::Now(), absl::Now() - start);
  awaited_ = told_ = false;
}

void Checkpointer::Park(const Membership& membership, bool finished) {
  Saver::Save save = NewSave(membership);
  save.commit.set_parked(true);
  save.commit.set_finished(finished);
  const auto& saved = membership.generation.checkpoints();
  bool started = !finished && !saved.empty() && saved.rbegin()->step() == state_.progress.step;
  if (started) {
    *save.commit.mutable_checkpoint() = *saved.rbegin();
    link_.Commit(save.commit, nullptr);
  }
  link_.Doing("saving", absl::InfiniteDuration());
  if (!saver_.AwaitIdle(kWaitForPrevious)) saver_.Abandon();

  bool failed = false;
  do {
    if (!started && saver_.AwaitIdle(absl::ZeroDuration())) {
      started = true;
      Start(save);
      link_.Doing("saving, then waiting", absl::InfiniteDuration());
    }
    const std::optional<std::string> trouble = saver_.trouble();
    if (!trouble || std::exchange(failed, true)) continue;
    link_.UpdateStatus([&](v1::WorkerStatus& status) {
      status.set_failed_save_generation(membership.generation.number());
      status.set_failed_save_cause(ValidUtf8(*trouble));
      status.set_failed_save_was_final(finished);
    });
    told_ = true;
  } while (!link_.AwaitNews(kCheckPeriod));
  if (failed) saver_.Abandon();
}

void Checkpointer::SaveAlone(const Membership& membership) {
  if (!saver_.AwaitIdle(kWaitForPrevious)) saver_.Abandon();
  if (!saver_.AwaitIdle(timeout_)) return;
  Saver::Save save = NewSave(membership);
  save.id.lone_worker = link_.worker();
  save.rank = 0;
  save.workers = 1;
  save.alarm = std::make_shared<Alarm>();
  Start(std::move(save));
  while (!saver_.AwaitIdle(kCheckPeriod) && !saver_.trouble()) {
  }
}

void Checkpointer::FinishWriting() {
  link_.Doing("finishing its share of a checkpoint", absl::InfiniteDuration());
  while (!saver_.AwaitIdle(kCheckPeriod) && !saver_.trouble()) {
  }
  link_.Close();
  saver_.AwaitSweep();
}

}  // namespace ballast
