#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>

#include <map>
#include <set>
#include <vector>

namespace ballast {

// In one kernel for each dtype. Given a mixed list, _foreach_copy_ launches one for each tensor.
// A kernel's writes have no order, so targets that share a storage are copied in turn, unless they
// are known to be `disjoint`.
inline void CopyEach(const std::vector<at::Tensor>& targets, const std::vector<at::Tensor>& sources,
                     bool disjoint = false) {
  using Lists = std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>;
  std::map<std::pair<at::ScalarType, bool>, Lists> alike;
  std::set<const c10::StorageImpl*> storages;
  std::vector<size_t> later;
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!disjoint && targets[i].has_storage() &&
        !storages.insert(targets[i].storage().unsafeGetStorageImpl()).second) {
      later.push_back(i);
      continue;
    }
    Lists& lists = alike[{targets[i].scalar_type(), targets[i].is_cpu() || sources[i].is_cpu()}];
    lists.first.push_back(targets[i]);
    lists.second.push_back(sources[i]);
  }
  for (const auto& [kind, lists] : alike) at::_foreach_copy_(lists.first, lists.second);
  for (const size_t i : later) targets[i].copy_(sources[i]);
}

}  // namespace ballast
