// The folder that holds one job's checkpoints.
#pragma once

#include <absl/status/statusor.h>

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace ballast {

// Names a save. Generations are never reused and each saves a step at most once, so neither are
// names. The order is that of time, also when a job has gone back to an earlier step.
struct SaveId {
  int64_t generation = 0;
  int64_t step = 0;
  // Set for a save that one worker wrote whole, having lost its peers and the coordinator.
  int lone_worker = -1;

  std::string Uri(const std::string& folder) const;
  auto operator<=>(const SaveId&) const = default;
};

// Whole or not, oldest first. Anything else in the folder is left out.
absl::StatusOr<std::vector<SaveId>> ListSaves(const std::string& folder);

// The manifest goes first, so that no half-deleted checkpoint looks whole. Files of other makers
// stay.
absl::Status DeleteSave(const std::string& uri);

// An empty file by which nodes find out whether they share the folder.
std::string StoreProbeName(int worker);

// A file in which the workers of a generation ask for a rollback while the coordinator is away.
std::string RollbackNoteName(int64_t generation);
std::optional<int64_t> RollbackNoteGeneration(std::string_view name);

// An empty file in a save's folder, by which a slow writer shows that it is still at work.
std::string ProgressMarkName(int rank, int count);

// Deletes the saves that are not in `keep`, and the folder if nothing else is in it.
absl::Status DeleteSaves(const std::string& folder, std::span<const std::string> keep);

// Deletes the saves before `newest`, whole or abandoned, and the store probes, whose URIs are not
// in `keep`. Rollback notes of earlier generations go too.
absl::Status Sweep(const std::string& folder, SaveId newest, std::span<const std::string> keep);

}  // namespace ballast
