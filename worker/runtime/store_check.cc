#include "worker/runtime/store_check.h"

#include <format>

#include "checkpoint/catalog.h"
#include "checkpoint/store/store.h"

namespace ballast {

v1::Witness CheckStoreIsShared(CoordinatorClient& coordinator, v1::JoinRequest request,
                               const v1::JoinResponse& job) {
  // Its node has been checked, or it runs with no cluster.
  if (job.witness().node() == job.node()) return job.witness();
  const std::string& folder = job.checkpoint_folder();
  const std::unique_ptr<Store> store = OpenStore(folder);
  const auto check = [&](const absl::Status& status) {
    if (status.ok()) return;
    throw std::runtime_error(
        std::format("node {} cannot use the store {}: {}", job.node(), folder, status.message()));
  };
  const std::string own = StoreProbeName(coordinator.worker());
  check(store->Put(own, {}));
  request.set_left_witness(true);
  const absl::StatusOr<v1::JoinResponse> answer = coordinator.Join(request);
  if (!answer.ok()) throw PermanentError(std::string(answer.status().message()));
  const v1::Witness& first = answer->witness();
  if (first.worker() == coordinator.worker()) return first;

  const absl::Status found = store->Size(StoreProbeName(first.worker())).status();
  check(store->Delete(own));
  if (found.ok()) return first;
  if (!absl::IsNotFound(found)) check(found);
  throw PermanentError(std::format(
      "node {} does not see what node {} wrote to {}. Every node needs the same store: set "
      "checkpoint.store, or the coordinator's --store, to s3:// or to a folder that all have "
      "mounted; or drain the node",
      job.node(), first.node(), folder));
}

}  // namespace ballast
