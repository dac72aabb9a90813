#include "worker/run/checkpointer.h"

#include <absl/strings/str_join.h>

#include <ranges>

#include "checkpoint/manifest.h"
#include "common/text.h"
#include "spec/defaults.h"
#include "worker/run/convert.h"

namespace ballast {
namespace {

// A save that is due waits this long for the one before, once. After that it is put off.
constexpr absl::Duration kWaitForPrevious = absl::Seconds(1);
constexpr absl::Duration kCheckPeriod = absl::Milliseconds(20);

std::set<std::string> TrainedNames(const ModelState& state) {
  std::set<std::string> names;
  for (const auto& [name, tensor] : state.replicas().parameters()) {
    if (tensor.requires_grad()) names.insert(std::string(kModelPrefix) + name);
  }
  return names;
}

}  // namespace

Checkpointer::Checkpointer(CoordinatorClient& coordinator, const Device& device,
                           const Settings& settings, const ModelState& state,
                           const v1::JoinResponse& job, const std::string& platform)
    : coordinator_(coordinator),
      settings_(settings),
      state_(state),
      folder_(job.checkpoint_folder()),
      timeout_(SaveTimeout(job.spec())),
      saver_(coordinator, device, folder_, timeout_, TrainedNames(state)),
      timer_(job.spec().checkpoint(), absl::Now()) {
  InfosOf(state.Save().tensors);  // What cannot be saved is refused before the first step.
  *details_.mutable_spec() = job.spec();
  details_.set_directory(job.directory());
  details_.set_platform(platform);
  for (const NamedTensor& each : state.replicas().parameters())
    details_.add_parameter_order(each.name);
  details_.mutable_progress()->set_dataset_size(state.program().training_data().size());
}

void Checkpointer::Entered(const Membership& membership) {
  // The loss may have cut a save short, and there are now fewer copies of the state in memory.
  if (membership.generation.recovery()) timer_.Insist();
}

bool Checkpointer::IsKeptStepNext() const {
  const v1::CheckpointPolicy& policy = details_.spec().checkpoint();
  const Progress next{.step = state_.progress.step + 1,
                      .position = state_.progress.position + settings_.global_batch};
  return (policy.has_keep_every_steps() && next.step % policy.keep_every_steps() == 0) ||
         (policy.has_keep_best() &&
          IsEvaluationScheduled(settings_, next, details_.progress().dataset_size()));
}

std::optional<double> Checkpointer::Score() {
  const std::string& metric = details_.spec().checkpoint().keep_best().metric();
  const Progress& progress = state_.progress;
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

SaveId Checkpointer::IdNow(const Membership& membership) const {
  return {membership.generation.number(), state_.progress.step};
}

std::string Checkpointer::UriNow(const Membership& membership) const {
  return IdNow(membership).Uri(folder_);
}

Votes Checkpointer::Vote() {
  if (IsKeptStepNext()) timer_.Insist();
  Votes votes{.save = timer_.IsDueAfter(state_.progress.step + 1, absl::Now())};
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
  Saver::Save save{.id = IdNow(membership),
                   .rank = membership.rank,
                   .workers = membership.size(),
                   .details = details_,
                   .cancellation = membership.cancellation};
  *save.details.mutable_progress() = ToProto(state_.progress, details_.progress().dataset_size());
  *save.details.mutable_spec()->mutable_training() = membership.generation.training();
  save.commit.set_generation(membership.generation.number());
  return save;
}

void Checkpointer::Start(Saver::Save save) {
  const absl::Time start = absl::Now();
  Snapshot snapshot = state_.Save();
  save.details.set_program_state(std::move(snapshot.description));
  score_missed_ = score_missed_ || save.rank != 0;  // One worker tells.
  save.score = Score();
  saver_.Start(std::move(save), std::move(snapshot.tensors));
  timer_.Began(start);
  StalledSince(start);
  awaited_ = told_ = false;
}

void Checkpointer::SaveAndWait(const Membership& membership, bool finished) {
  Saver::Save save = NewSave(membership);
  save.commit.set_parked(true);
  save.commit.set_finished(finished);
  const auto& saved = membership.generation.checkpoints();
  bool started = !finished && !saved.empty() && saved.rbegin()->step() == state_.progress.step;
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
      status.set_failed_save_generation(membership.generation.number());
      status.set_failed_save_cause(ValidUtf8(*trouble));
      status.set_failed_save_was_final(finished);
    });
    told_ = true;
  } while (!coordinator_.AwaitNews(kCheckPeriod));
  if (failed) saver_.Abandon();
}

void Checkpointer::SaveAlone(const Membership& membership) {
  if (!saver_.AwaitIdle(kWaitForPrevious)) saver_.Abandon();
  if (!saver_.AwaitIdle(timeout_)) return;
  Saver::Save save = NewSave(membership);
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
