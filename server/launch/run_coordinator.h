#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/launch/run_writer.h"
#include "server/rpc/api_server.h"

namespace ballast {

// A run's coordinator, for as long as this node holds the lease. Its SQLite file is a cache on the
// node's own disk, and what counts is in the run's directory.
class RunCoordinator {
 public:
  struct Options {
    RunDirectory directory;
    RunSecrets secrets;
    // Its `address` is the IP address to listen on.
    Lease lease;
    std::filesystem::path scratch;
    absl::Duration worker_patience;
  };

  // Appends to `newest`. Fails with ABORTED if another node was faster, and with UNAVAILABLE if the
  // directory failed.
  static absl::StatusOr<std::unique_ptr<RunCoordinator>> TakeOver(const Options& options,
                                                                  const RunEntry& newest);

  // Releases the lease, if it still holds it.
  ~RunCoordinator();

  const RunWriter& writer() const { return *writer_; }

  // The coordinator could renew its lease for ever, and store nothing.
  absl::Status DiskFailure() const { return coordinator_->database().failure(); }

  // The slots of each node that it has heard from.
  std::vector<int> SlotsByNode() const;

  // Submits the lease's job, or resumes the run's job with it. `slots` is for the default replicas.
  // Returns the choices that were made for the user.
  absl::StatusOr<std::vector<std::string>> StartJob(const RunState& state, int slots);

  absl::Status PauseJob(const std::string& id);

 private:
  explicit RunCoordinator(const Options& options)
      : uri_(options.directory.uri()), folder_(options.scratch / "coordinator") {}

  const std::string uri_;
  const std::filesystem::path folder_;
  std::unique_ptr<RunWriter> writer_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<Authorizer> authorizer_;
  std::unique_ptr<ApiServer> api_;
};

}  // namespace ballast
