#include "worker/runtime/checkpointer.h"

#include <absl/strings/str_join.h>

#include <ranges>

#include "common/text.h"
#include "spec/defaults.h"
#include "worker/runtime/convert.h"
#include "worker/runtime/restore.h"

namespace ballast {
namespace {

// A save that is due waits this long for the one before, once. After that it is put off.
constexpr absl::Duration kWaitForPrevious = absl::Seconds(1);
constexpr absl::Duration kCheckPeriod = absl::Milliseconds(20);

}  // namespace

Checkpointer::Checkpointer(CoordinatorClient& coordinator, const Membership& membership,
                           TrainingState& state, const v1::JoinResponse& job,
                           const std::string& platform)
    : coordinator_(coordinator),
      membership_(membership),
      state_(state),
      folder_(job.checkpoint_folder()),
      saver_(coordinator, state, folder_, SaveTimeout(job.spec())),
      timer_(job.spec().checkpoint(), absl::Now()) {
  *details_.mutable_spec() = job.spec();
  details_.set_directory(job.directory());
  details_.set_platform(platform);
  for (const std::string& name : state.ParameterOrder()) details_.add_parameter_order(name);
  details_.mutable_progress()->set_dataset_size(state.dataset_size());
}

bool Checkpointer::RestoreNewest(const Gather& gather) {
  return Restorer(coordinator_, membership_, state_, gather, StartupTimeout(details_.spec()))
      .RestoreNewest(folder_);
}

void Checkpointer::Entered() {
  // The loss may have cut a save short, and there are now fewer copies of the state in memory.
  if (membership_.generation.recovery()) timer_.Insist();
}

std::optional<double> Checkpointer::Score() {
  const std::string& metric = details_.spec().checkpoint().keep_best().metric();
  const Progress& progress = state_.progress();
  if (metric.empty() || (metric.starts_with("eval_") && !progress.evaluated)) return std::nullopt;
  if (progress.metrics.contains(metric)) return progress.metrics.at(metric);
  if (progress.step > 0 && !std::exchange(score_missed_, true)) {
    coordinator_.Notify(
        v1::EVENT_KIND_WARNING,
        absl::StrCat("checkpoint.keep_best: the job has no metric ", metric, ". It has ",
                     absl::StrJoin(std::views::keys(progress.metrics), ", ")));
  }
  return std::nullopt;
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

Votes Checkpointer::Vote(bool evaluation_follows) {
  const v1::CheckpointPolicy& policy = details_.spec().checkpoint();
  const int64_t step = state_.progress().step + 1;
  if ((policy.has_keep_every_steps() && step % policy.keep_every_steps() == 0) ||
      (policy.has_keep_best() && evaluation_follows)) {
    timer_.Insist();
  }
  Votes votes{.save = timer_.IsDueAfter(step, absl::Now())};
  const bool wait = votes.save && !std::exchange(awaited_, true);
  const absl::Time start = absl::Now();
  votes.saving = !saver_.AwaitIdle(wait ? kWaitForPrevious : absl::ZeroDuration());
  if (wait) stall_ += absl::Now() - start;
  const std::optional<std::string> trouble = saver_.trouble();
  if (trouble && !std::exchange(told_, true)) {
    votes.save_failed = true;
    coordinator_.Notify(v1::EVENT_KIND_WARNING, "a save failed, and training goes on: " + *trouble);
  }
  return votes;
}

void Checkpointer::ActOn(const Votes& votes) {
  if (votes.save_failed) {
    saver_.Abandon();
    timer_.Failed(absl::Now());
  }
  if (!votes.save) return;
  // A skipped step may be the first sign of a state that should not push out a good checkpoint.
  if (votes.saving || state_.progress().skipped_in_a_row > 0) {
    timer_.Insist();
  } else {
    Start(NewSave());
  }
}

Saver::Save Checkpointer::NewSave() const {
  Saver::Save save{.id = IdNow(),
                   .rank = membership_.rank,
                   .workers = membership_.size(),
                   .details = details_,
                   .cancellation = membership_.cancellation};
  *save.details.mutable_progress() = ToProto(state_.progress(), details_.progress().dataset_size());
  *save.details.mutable_spec()->mutable_training() = membership_.generation.training();
  save.commit.set_generation(membership_.generation.number());
  return save;
}

void Checkpointer::Start(Saver::Save save) {
  const absl::Time start = absl::Now();
  StateSnapshot snapshot = state_.Save();
  save.details.set_program_state(std::move(snapshot.description));
  score_missed_ = score_missed_ || save.rank != 0;  // One worker tells.
  save.score = Score();
  saver_.Start(std::move(save), std::move(snapshot));
  timer_.Began(start);
  StalledSince(start);
  awaited_ = told_ = false;
}

void Checkpointer::SaveAndWait(bool finished) {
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
  coordinator_.SetActivity("finishing its share of a checkpoint", absl::InfiniteDuration());
  while (!saver_.AwaitIdle(kCheckPeriod) && !saver_.trouble()) {
  }
  coordinator_.Close();
  saver_.AwaitSweep();
}

}  // namespace ballast
