#include "checkpoint/store_probe.h"

#include <absl/strings/str_format.h>

#include "checkpoint/catalog.h"
#include "checkpoint/store/store.h"

namespace ballast {

absl::Status StoreProbe::Explain(const absl::Status& status) const {
  if (status.ok()) return status;
  return absl::UnavailableError(
      absl::StrFormat("node %s cannot use the store %s: %s", node_, folder_, status.message()));
}

absl::Status StoreProbe::Write() const {
  return Explain(OpenStore(folder_)->Put(StoreProbeName(worker_), {}));
}

absl::Status StoreProbe::Delete() const {
  return Explain(OpenStore(folder_)->Delete(StoreProbeName(worker_)));
}

absl::Status StoreProbe::Find(int worker, const std::string& node) const {
  const absl::Status found = OpenStore(folder_)->Size(StoreProbeName(worker)).status();
  if (!absl::IsNotFound(found)) return Explain(found);
  return absl::NotFoundError(absl::StrFormat(
      "node %s does not see what node %s wrote to %s. Every node needs the same store: set "
      "checkpoint.store, or the coordinator's --store, to s3:// or to a folder that all have "
      "mounted",
      node_, node, folder_));
}

}  // namespace ballast
