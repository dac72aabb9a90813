#include "worker/runtime/store_check.h"

#include "checkpoint/catalog.h"
#include "checkpoint/store_probe.h"
#include "common/text.h"

namespace ballast {
namespace {

v1::Witness JoinAgain(CoordinatorClient& coordinator, const v1::JoinRequest& request) {
  const absl::StatusOr<v1::JoinResponse> answer = coordinator.Join(request);
  if (!answer.ok()) throw PermanentError(std::string(answer.status().message()));
  return answer->witness();
}

}  // namespace

v1::Witness CheckStoreIsShared(CoordinatorClient& coordinator, v1::JoinRequest request,
                               const v1::JoinResponse& job) {
  if (job.node().empty()) return job.witness();  // It runs with no cluster.
  const std::string& folder = job.checkpoint_folder();
  v1::Witness first = job.witness();
  // A store that cannot be listed fails the check below, or else the restore.
  if (const absl::StatusOr<std::vector<SaveId>> saves = ListSaves(folder);
      saves.ok() && !saves->empty()) {
    request.set_stored_generation(saves->back().generation);
    first = JoinAgain(coordinator, request);
  }
  if (first.node() == job.node()) return first;

  const auto check = [&](const absl::Status& status) {
    if (status.ok()) return;
    request.set_store_error(ValidUtf8(status.message()));
    JoinAgain(coordinator, request);  // It dismisses the worker if the job has other nodes.
    if (absl::IsNotFound(status)) throw PermanentError(request.store_error());
    throw std::runtime_error(request.store_error());
  };
  const StoreProbe probe(folder, job.node(), coordinator.worker());
  check(probe.Write());
  request.set_left_witness(true);
  first = JoinAgain(coordinator, request);
  if (first.worker() == coordinator.worker()) return first;
  absl::Status found = probe.Find(first.worker(), first.node());
  found.Update(probe.Delete());
  check(found);
  return first;
}

}  // namespace ballast
