#include "worker/runtime/unrecorded.h"

#include <algorithm>

#include "checkpoint/store/store.h"
#include "common/status.h"

namespace ballast {

absl::StatusOr<std::vector<SaveId>> ListUnrecorded(const v1::Generation& generation,
                                                   const std::string& folder) {
  ASSIGN_OR_RETURN(std::vector<SaveId> saves, ListSaves(folder));
  const auto& known = generation.checkpoints();
  std::erase_if(saves, [&](const SaveId& id) {
    return id.generation < generation.adopt_from() ||
           (!known.empty() && id.step <= known.rbegin()->step());
  });
  std::ranges::stable_sort(saves, {}, &SaveId::step);
  return saves;
}

void LeaveRollback(const v1::Notice& notice, const v1::Generation& generation,
                   const std::string& folder) {
  const std::string bytes = notice.SerializeAsString();
  // Every worker tries, and there is nobody to tell of a failure.
  OpenStore(folder)
      ->Put(RollbackNoteName(generation.number()), std::array<std::string_view, 1>{bytes})
      .IgnoreError();
}

absl::StatusOr<std::optional<v1::Notice>> FindRollback(const v1::Generation& generation,
                                                       const std::string& folder) {
  const std::unique_ptr<Store> store = OpenStore(folder);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, store->List());
  for (const std::string& name : names) {
    // A rollback that has been made moves `adopt_from` past its generation.
    if (RollbackNoteGeneration(name).value_or(-1) < generation.adopt_from()) continue;
    ASSIGN_OR_RETURN(const std::string bytes, ReadObject(*store, name, 1 << 20));
    if (v1::Notice notice; notice.ParseFromString(bytes) && notice.has_rollback()) return notice;
  }
  return std::nullopt;
}

}  // namespace ballast
