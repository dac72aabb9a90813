#include "worker/runtime/unrecorded.h"

#include <algorithm>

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

}  // namespace ballast
