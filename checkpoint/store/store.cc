#include "checkpoint/store/store.h"

#include "common/status.h"
#include "common/text.h"
#include "common/uri.h"

namespace ballast {

std::unique_ptr<Store> OpenStore(const std::string& uri) {
  return IsS3(uri) ? OpenS3Store(uri) : OpenFolderStore(uri);
}

absl::StatusOr<std::string> ReadObject(Store& store, std::string_view name, int64_t limit) {
  ASSIGN_OR_RETURN(const int64_t size, store.Size(name));
  if (size > limit) {
    return absl::DataLossError(absl::StrCat(name, " is past the limit of ", HumanBytes(limit)));
  }
  std::string bytes(size, '\0');
  RETURN_IF_ERROR(store.Read(name, 0, bytes));
  return bytes;
}

}  // namespace ballast
