#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <filesystem>
#include <future>
#include <optional>
#include <string>

#include "ballast/record/v1/run.pb.h"

namespace ballast {

// What Slurm's variables say of the job that this process runs in.
struct SlurmJob {
  // Empty outside Slurm. Fails if this is one of several tasks on a node.
  static absl::StatusOr<std::optional<SlurmJob>> FromEnvironment();

  // As its commands take it.
  std::string id;
  // Empty on a login node.
  std::string node;
  int nodes = 1;
  // On this node, and their indexes.
  int gpus = 0;
  std::string gpu_indexes;
  absl::Time end_time = absl::InfiniteFuture();
};

// Slurm's commands. They are optional: a container may not have them.
class Slurm {
 public:
  // `scratch` is a folder for their output.
  Slurm(SlurmJob job, std::filesystem::path scratch)
      : job_(std::move(job)), scratch_(std::move(scratch)) {}

  // Never waits. It asks now and then, because a limit can change and older versions have no
  // variable for it.
  absl::Time EndTime();

  // False for a job that was cancelled.
  bool IsBeingPreempted() const;

  absl::Status Requeue() const;

 private:
  // One field of `squeue`.
  absl::StatusOr<std::string> Ask(const std::string& field) const;
  absl::StatusOr<std::string> Run(std::vector<std::string> command) const;

  SlurmJob job_;
  const std::filesystem::path scratch_;
  absl::Time next_question_ = absl::InfinitePast();
  std::future<absl::StatusOr<std::string>> answer_;
};

// How long before the end of an allocation of this length the job must be asked to pause.
absl::Duration TimeToSave(const record::v1::RunState& state, absl::Duration length);

}  // namespace ballast
