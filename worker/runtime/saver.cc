#include "worker/runtime/saver.h"

#include "checkpoint/manifest.h"
#include "checkpoint/reader.h"
#include "checkpoint/writer.h"
#include "common/files.h"
#include "common/get_env.h"
#include "common/parallel.h"
#include "common/status.h"
#include "common/worker_env.h"
#include "spec/defaults.h"
#include "workdir/archive.h"
#include "worker/runtime/keep_policy.h"
#include "worker/runtime/unrecorded.h"

namespace ballast {
namespace {

// So that the store is busy with one while another is hashed or synced.
constexpr int kFilesAtOnce = 3;
constexpr int kWritten = -1;
constexpr int kErrorsBeforeTrouble = 4;
constexpr absl::Duration kFirstRetry = absl::Milliseconds(200);
constexpr absl::Duration kLongestRetry = absl::Seconds(10);
constexpr absl::Duration kCancellationPeriod = absl::Milliseconds(20);
constexpr absl::Duration kSweepPatience = absl::Seconds(20);

}  // namespace

Saver::Saver(CoordinatorClient& coordinator, const TrainingState& state,
             const v1::JoinResponse& job)
    : coordinator_(coordinator),
      state_(state),
      folder_(job.checkpoint_folder()),
      policy_(job.spec().checkpoint()),
      probe_owner_(job.witness().worker()),
      deadline_(SaveTimeout(job.spec())),
      reuse_(folder_, [&coordinator](const std::string& warning) {
        coordinator.Notify(v1::EVENT_KIND_WARNING, warning);
      }) {}

Saver::~Saver() { Abandon(); }

void Saver::Start(Save save, StateSnapshot snapshot) {
  save.start_time = absl::Now();
  {
    const absl::MutexLock lock(mutex_);
    copied_ = idle_ = abandoned_ = false;
    approved_ = !save.needs_approval;
    deadline_.Extend();
    error_.reset();
  }
  writer_ = std::jthread([this, save = std::move(save), snapshot = std::move(snapshot)]() mutable {
    std::exception_ptr error;
    try {
      Write(save, Copy(save, std::move(snapshot)));
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    const absl::MutexLock lock(mutex_);
    if (error) bad_state_ = error;
    copied_ = idle_ = true;
  });
}

std::vector<HostCopy::Part> Saver::Copy(const Save& save, StateSnapshot snapshot) {
  std::vector<uint64_t> fingerprints;
  if (save.needs_approval) fingerprints = snapshot.fingerprints();
  std::vector<HostCopy::Part> parts = copy_.Take(std::move(snapshot), save.rank, save.workers);
  {
    const absl::MutexLock lock(mutex_);
    fingerprints_ = std::move(fingerprints);
    copied_ = true;
  }
  deadline_.Extend();
  const std::optional<std::string> name = copy_.FindDiverged(state_);
  // If it is so on this worker alone, the comparison has the better message.
  if (name && AwaitApproval(save)) {
    throw PermanentError(absl::StrCat(name->substr(kModelPrefix.size()),
                                      " is not finite after step ", save.id.step,
                                      ", so the state was not saved. Try a lower learning rate"));
  }
  return parts;
}

void Saver::AwaitCopy() const {
  const absl::MutexLock lock(mutex_);
  mutex_.Await(absl::Condition(&copied_));
}

std::vector<uint64_t> Saver::AwaitFingerprints() const {
  const absl::MutexLock lock(mutex_);
  mutex_.Await(absl::Condition(&copied_));
  if (bad_state_) std::rethrow_exception(bad_state_);
  return fingerprints_;
}

void Saver::Approve() {
  const absl::MutexLock lock(mutex_);
  approved_ = true;
}

// False if the save is given up first. The wait is as long as a step, which the store is not to
// blame for.
bool Saver::AwaitApproval(const Save& save) {
  const absl::MutexLock lock(mutex_);
  if (approved_) return true;
  held_ = true;
  error_.reset();
  while (!approved_ && !abandoned_ && !save.cancellation->cancelled()) {
    mutex_.AwaitWithTimeout(absl::Condition(&approved_), kCancellationPeriod);
  }
  held_ = false;
  deadline_.Extend();
  return approved_;
}

// Beside the checkpoints, so that they can be resumed without the coordinator's copy.
absl::Status Saver::KeepWorkdir(const v1::JobSpec& spec) {
  if (workdir_kept_ || spec.workdir_digest().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string name, WorkdirFileName(spec.workdir_digest()));
  ASSIGN_OR_RETURN(const std::string archive,
                   ReadFile(GetEnv(kWorkdirArchiveVariable), kMaxWorkdirBytes));
  RETURN_IF_ERROR(
      OpenStore(folder_)->Put(name, std::array<std::string_view, 1>{archive}, on_progress_));
  workdir_kept_ = true;
  return absl::OkStatus();
}

bool Saver::Wanted(const Save& save) const {
  const absl::MutexLock lock(mutex_);
  return !abandoned_ && !save.cancellation->cancelled();
}

absl::Status Saver::SaveFile(const Save& save, Store& store, const HostCopy::Part& part) {
  const std::string& name = copy_.plan().manifest().files(part.file).name();
  const std::string_view data(part.data.data(), part.data.size());
  const std::string header = HeaderFor(copy_.plan(), part.file, data);
  if (reuse_.TryCopy(save.id, name, header, data, on_progress_)) return absl::OkStatus();
  return store.Put(name, std::array<std::string_view, 2>{header, data}, on_progress_);
}

// Leaves in `parts` what is still to be written.
absl::Status Saver::WriteOwnFiles(const Save& save, Store& store,
                                  std::vector<HostCopy::Part>& parts) {
  if (save.rank == 0) RETURN_IF_ERROR(KeepWorkdir(save.details.spec()));
  absl::Status written = ParallelFor(std::ssize(parts), kFilesAtOnce, [&](int, int64_t index) {
    if (!Wanted(save)) return absl::OkStatus();
    RETURN_IF_ERROR(SaveFile(save, store, parts[index]));
    parts[index].file = kWritten;
    const absl::MutexLock lock(mutex_);
    error_.reset();
    return absl::OkStatus();
  });
  std::erase_if(parts, [](const HostCopy::Part& part) { return part.file == kWritten; });
  return written;
}

v1::Checkpoint Saver::Describe(const SaveId& id, const v1::Manifest& manifest) const {
  v1::Checkpoint checkpoint = Summarize(id.Uri(folder_), manifest);
  if (const auto score = ScoreOf(policy_, manifest.progress())) checkpoint.set_score(*score);
  return checkpoint;
}

// Earlier workers may have gone before they could commit their saves. The sweep that follows this
// worker's first commit would delete those, milestones and the best among them.
absl::Status Saver::CommitUnrecorded(const Save& save) {
  if (unrecorded_committed_) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<SaveId> saves, ListUnrecorded(save.generation, folder_));
  for (const SaveId& id : saves) {
    if (id >= save.id || id.step > save.id.step) continue;
    const absl::StatusOr<v1::Manifest> manifest = ReadManifest(*OpenStore(id.Uri(folder_)));
    on_progress_();
    if (absl::IsNotFound(manifest.status()) || absl::IsDataLoss(manifest.status())) continue;
    RETURN_IF_ERROR(manifest.status());
    v1::CommitCheckpointRequest commit;
    commit.set_generation(id.generation);
    *commit.mutable_checkpoint() = Describe(id, *manifest);
    coordinator_.Commit(std::move(commit), nullptr);
  }
  unrecorded_committed_ = true;
  return absl::OkStatus();
}

// Returns whether the checkpoint is whole, which it is not while a peer is still writing.
absl::StatusOr<bool> Saver::Attempt(const Save& save, std::vector<HostCopy::Part>& parts) {
  const std::unique_ptr<Store> store = OpenStore(save.id.Uri(folder_));
  RETURN_IF_ERROR(
      deadline_.ShowWhile(*store, save.rank, [&] { return WriteOwnFiles(save, *store, parts); }));
  if (!parts.empty() || !AwaitApproval(save)) return false;
  ASSIGN_OR_RETURN(const std::optional<v1::Manifest> manifest,
                   save.rank == 0 ? TryToComplete(*store, copy_.plan(), save.details, on_progress_)
                                  : FindManifest(*store));
  if (!manifest) {
    deadline_.WatchPeers(*store);
    return false;
  }
  RETURN_IF_ERROR(CommitUnrecorded(save));
  v1::CommitCheckpointRequest commit = save.commit;
  *commit.mutable_checkpoint() = Describe(save.id, *manifest);
  commit.set_save_seconds(absl::ToDoubleSeconds(absl::Now() - save.start_time));
  coordinator_.Commit(
      std::move(commit),
      [this, id = save.id](const v1::CommitCheckpointResponse& kept) { SweepLater(id, kept); });
  return true;
}

void Saver::Write(const Save& save, std::vector<HostCopy::Part> parts) {
  absl::Duration peer_wait = absl::Milliseconds(1);
  for (int errors = 0; Wanted(save);) {
    const absl::StatusOr<bool> whole = Attempt(save, parts);
    if (whole.value_or(false)) return;
    const absl::MutexLock lock(mutex_);
    absl::Duration pause = peer_wait = std::min(peer_wait * 1.5, absl::Milliseconds(500));
    if (whole.ok()) {
      errors = 0;
      error_.reset();
    } else {
      pause = std::min(kFirstRetry * (1 << std::min(errors, 10)), kLongestRetry);
      if (++errors >= kErrorsBeforeTrouble && !abandoned_) error_ = whole.status().message();
    }
    mutex_.AwaitWithTimeout(absl::Condition(&abandoned_), pause);
  }
  // It may turn out whole all the same, and only a peer know.
  unrecorded_committed_ = false;
}

bool Saver::AwaitIdle(absl::Duration timeout) const {
  const absl::MutexLock lock(mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&idle_), timeout);
}

std::optional<std::string> Saver::trouble() const {
  const absl::MutexLock lock(mutex_);
  if (bad_state_) std::rethrow_exception(bad_state_);
  if (idle_ || held_) return std::nullopt;
  if (error_ || !deadline_.passed()) return error_;
  return absl::StrCat("the checkpoint in ", folder_, " made no progress for ",
                      absl::FormatDuration(deadline_.timeout()),
                      ". Check that the store answers and that every node sees the same folder");
}

void Saver::Abandon() {
  const absl::MutexLock lock(mutex_);
  abandoned_ = true;
  error_.reset();  // It must not be taken for the next save's.
}

void Saver::SweepLater(SaveId newest, const v1::CommitCheckpointResponse& kept) {
  const absl::MutexLock lock(mutex_);
  std::vector<std::string> keep(kept.keep().begin(), kept.keep().end());
  keep.push_back(absl::StrCat(folder_, "/", StoreProbeName(probe_owner_)));
  sweep_ = {newest, std::move(keep)};
  if (!std::exchange(swept_, false)) return;
  sweeper_ = std::jthread([this] {
    const absl::MutexLock sweeping(mutex_);
    while (const auto next = std::exchange(sweep_, std::nullopt)) {
      mutex_.unlock();
      const absl::Status status = Sweep(folder_, next->first, next->second);
      if (!status.ok()) {
        coordinator_.Notify(v1::EVENT_KIND_WARNING,
                            absl::StrCat("old checkpoints stay: ", status.message()));
      }
      mutex_.lock();
    }
    swept_ = true;
  });
}

void Saver::AwaitSweep() const {
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&swept_), kSweepPatience);
}

}  // namespace ballast
