#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>

#include <map>
#include <vector>

namespace ballast {

// In one kernel for each dtype. Given a mixed list, _foreach_copy_ launches one for each tensor.
inline void CopyEach(const std::vector<at::Tensor>& targets,
                     const std::vector<at::Tensor>& sources) {
  using Lists = std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>;
  std::map<std::pair<at::ScalarType, bool>, Lists> alike;
  for (size_t i = 0; i < targets.size(); ++i) {
    Lists& lists = alike[{targets[i].scalar_type(), targets[i].is_cpu() || sources[i].is_cpu()}];
    lists.first.push_back(targets[i]);
    lists.second.push_back(sources[i]);
  }
  for (const auto& [kind, lists] : alike) at::_foreach_copy_(lists.first, lists.second);
}

}  // namespace ballast
