#include "worker/runtime/restore.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <format>

#include "checkpoint/compare.h"
#include "checkpoint/manifest.h"
#include "checkpoint/reader.h"
#include "common/status.h"
#include "spec/changes.h"
#include "spec/defaults.h"
#include "worker/runtime/convert.h"
#include "worker/runtime/unrecorded.h"

namespace ballast {
namespace {

bool IsDamage(const absl::Status& status) {
  return absl::IsDataLoss(status) || absl::IsNotFound(status);
}

// What the job saved while the coordinator was away.
std::vector<std::string> FindUnrecorded(const v1::Generation& generation,
                                        const std::string& folder) {
  // A store that cannot be read must not look like one with nothing in it.
  const absl::StatusOr<std::vector<SaveId>> saves = ListUnrecorded(generation, folder);
  if (!saves.ok()) throw std::runtime_error(std::string(saves.status().message()));
  std::vector<std::string> uris;
  for (const SaveId& id : *saves) {
    if (!absl::IsNotFound(CheckpointReader::Open(id.Uri(folder)).status())) {
      uris.push_back(id.Uri(folder));
    }
  }
  return uris;
}

}  // namespace

absl::StatusOr<v1::Manifest> Restorer::Read(const std::string& uri) {
  ASSIGN_OR_RETURN(const CheckpointReader reader, CheckpointReader::Open(uri));
  std::vector<TensorInfo> saved;
  for (const v1::TensorEntry& each : reader.manifest().tensors()) saved.push_back(InfoOf(each));
  const std::vector<TensorInfo> tensors =
      state_.BeginLoad(reader.manifest().program_state(), saved);
  RETURN_IF_ERROR(Annotate(CheckSameTensors(reader.manifest(), tensors),
                           "checkpoint " + uri + " does not fit the program's model"));
  RETURN_IF_ERROR(reader.ReadAll(
      [&](int index, const v1::Chunk& chunk) {
        membership_.cancellation->ThrowIfCancelled();
        coordinator_.SetActivity("restoring a checkpoint", allowance_);
        return state_.Place({index, chunk.start(), chunk.size()});
      },
      [&](int index, const v1::Chunk& chunk, std::span<const char> bytes) {
        state_.Write({index, chunk.start(), chunk.size()}, bytes);
      },
      [&](int index) { return state_.Holds(index); }));
  return reader.manifest();
}

void Restorer::Adopt(const v1::Manifest& manifest) {
  Progress progress = FromProto(manifest.progress());
  // A run that stopped itself goes on if it is given a new length.
  const v1::Training& then = manifest.spec().training();
  const v1::Training& now = membership_.generation.training();
  if (then.steps() != now.steps() || then.epochs() != now.epochs()) progress.stopped = false;
  std::vector<std::string> changes = state_.EndLoad(std::move(progress));
  if (manifest.progress().dataset_size() != state_.dataset_size()) {
    changes.push_back(std::format("the training data changed from {} to {} samples",
                                  manifest.progress().dataset_size(), state_.dataset_size()));
  }
  if (state_.follows_evaluations() && (then.eval_every_steps() != now.eval_every_steps() ||
                                       then.eval_every_epochs() != now.eval_every_epochs())) {
    changes.emplace_back(
        "the job now evaluates at other steps, and its scheduler or `on_eval` follows evaluations");
  }
  changes.insert(changes.begin(), manifest.same_bits_ended_by().begin(),
                 manifest.same_bits_ended_by().end());
  for (const std::string& change : changes)
    coordinator_.Notify(v1::EVENT_KIND_SAME_BITS_ENDED, change);
}

// A coordinator that was restored from a backup has forgotten any resume with other settings.
void Restorer::CompareSettings(const v1::Manifest& unrecorded) {
  v1::JobSpec then;
  v1::JobSpec now;
  *then.mutable_training() = ResolveTraining(unrecorded.spec().training(), {}, 1, kFirstNumerics);
  *now.mutable_training() = membership_.generation.training();
  for (const SettingChange& change : ListChanges(then, now)) {
    if (!change.alters_result) continue;
    coordinator_.Notify(v1::EVENT_KIND_SAME_BITS_ENDED,
                        "since the checkpoint was saved, " + change.description);
  }
}

absl::Status Restorer::WorstOfAll(const absl::Status& mine) {
  const std::string encoded = static_cast<char>(mine.code()) + std::string(mine.message());
  absl::Status worst;
  for (const std::string& each : peers_.Gather(encoded)) {
    const absl::Status status(static_cast<absl::StatusCode>(each[0]), each.substr(1));
    if (worst.ok() || (IsDamage(worst) && !status.ok() && !IsDamage(status))) worst = status;
  }
  return worst;
}

// One worker looks, so that all try the same ones even if the folder changes meanwhile.
std::vector<std::string> Restorer::AgreeOnCandidates(const std::string& folder) {
  const v1::Generation& generation = membership_.generation;
  std::vector<std::string> uris;
  if (membership_.rank == 0) {
    const absl::StatusOr<std::optional<v1::Notice>> left = FindRollback(generation, folder);
    if (!left.ok()) throw std::runtime_error(std::string(left.status().message()));
    if (const std::optional<v1::Notice>& notice = *left)
      coordinator_.RollBack(notice->rollback(), notice->message());
    for (const v1::Checkpoint& known : generation.checkpoints()) uris.push_back(known.uri());
    for (std::string& uri : FindUnrecorded(generation, folder)) uris.push_back(std::move(uri));
  }
  const std::string agreed = peers_.Gather(absl::StrJoin(uris, std::string(1, '\0')))[0];
  return absl::StrSplit(agreed, '\0', absl::SkipEmpty());
}

std::optional<v1::Manifest> Restorer::RestoreNewest(const std::string& folder) {
  std::vector<std::string> uris = AgreeOnCandidates(folder);
  if (uris.empty()) return std::nullopt;

  std::vector<std::pair<std::string, std::string>> damaged;
  for (; !uris.empty(); uris.pop_back()) {
    absl::StatusOr<v1::Manifest> manifest = Read(uris.back());
    const absl::Status status = WorstOfAll(manifest.status());
    const std::string cause(status.message());
    if (IsDamage(status)) {
      damaged.emplace_back(uris.back(), cause);
      continue;
    }
    if (absl::IsFailedPrecondition(status) || absl::IsUnimplemented(status))
      throw PermanentError(cause);
    if (!status.ok()) throw std::runtime_error(cause);

    Adopt(*manifest);
    // The coordinator records a checkpoint only once it has the metrics up to it.
    if (std::ranges::count(membership_.generation.checkpoints(), uris.back(),
                           &v1::Checkpoint::uri) > 0) {
      manifest->clear_unsent_points();
      manifest->clear_first_unsent_step();
    } else {
      CompareSettings(*manifest);
    }
    if (membership_.rank != 0) return *std::move(manifest);
    // Only now may the job forget them: with none left it would start over.
    for (const auto& [uri, why] : damaged) {
      v1::Notice notice;
      notice.set_damaged_checkpoint(uri);
      coordinator_.Notify(v1::EVENT_KIND_WARNING, why + "; falling back to an older one", notice);
    }
    coordinator_.Notify(v1::EVENT_KIND_RESTORE, std::format("restored step {} from {}",
                                                            state_.progress().step, uris.back()));
    if (manifest->has_first_unsent_step() && !manifest->unsent_points().empty()) {
      coordinator_.Notify(v1::EVENT_KIND_WARNING,
                          DescribeLostMetrics(manifest->first_unsent_step(),
                                              manifest->unsent_points(0).step() - 1));
    }
    return *std::move(manifest);
  }
  throw PermanentError(
      damaged.front().second +
      ". The job has no other checkpoint that verifies, and will not start over by "
      "itself: put the files back and resume it, or submit it again");
}

}  // namespace ballast
