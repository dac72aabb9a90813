#include "worker/engine/train/not_finite.h"

#include <ATen/ATen.h>
#include <c10/util/StringUtil.h>

#include <format>
#include <numeric>

namespace ballast {
namespace {

constexpr size_t kMostNamed = 64;

std::string List(std::vector<int64_t> numbers) {
  std::ranges::sort(numbers);
  const size_t count = numbers.size();
  if (count <= kMostNamed) return c10::Join(", ", numbers);
  numbers.resize(kMostNamed);
  return std::format("{} and {} more, which `ballast replay` lists", c10::Join(", ", numbers),
                     count - kMostNamed);
}

// Streams have no indices.
std::string Describe(const std::vector<int64_t>& indices, const std::vector<int>& replicas) {
  if (indices.empty()) {
    return (replicas.size() == 1 ? "the samples of replica " : "the samples of replicas ") +
           List({replicas.begin(), replicas.end()});
  }
  return (indices.size() == 1 ? "dataset index " : "dataset indices ") + List(indices);
}

// Looks in the tensors that have a row for each sample.
std::vector<int64_t> RowsNotFinite(const Inputs& inputs) {
  at::Tensor finite = at::ones({inputs.samples}, at::kBool);
  for (const at::Tensor& each : inputs.tensors) {
    if (each.is_floating_point() && each.layout() == at::kStrided && each.dim() > 0 &&
        each.numel() > 0 && each.size(0) == inputs.samples && each.element_size() > 1) {
      finite &= each.isfinite().reshape({inputs.samples, -1}).all(1).cpu();
    }
  }
  const at::Tensor rows = finite.logical_not().nonzero();
  return {rows.const_data_ptr<int64_t>(), rows.const_data_ptr<int64_t>() + rows.numel()};
}

std::string DescribeInputs(const Layout& layout, int passes, StepLoader& loader) {
  std::vector<int64_t> indices;
  std::vector<int> replicas;
  for (auto replica = static_cast<int>(layout.hosted().begin); replica < layout.hosted().end;
       ++replica) {
    std::vector<int64_t> rows;
    int64_t samples = 0;
    for (int pass = 0; pass < passes; ++pass) {
      const Inputs& inputs = loader.Peek(replica, pass);
      for (const int64_t row : RowsNotFinite(inputs)) rows.push_back(samples + row);
      samples += inputs.samples;
    }
    if (rows.empty()) continue;
    replicas.push_back(replica);
    const std::vector<int64_t> all = loader.Indices(replica);
    if (std::ssize(all) != samples) continue;
    for (const int64_t row : rows) indices.push_back(all[row]);
  }
  return replicas.empty() ? "" : Describe(indices, replicas);
}

}  // namespace

NotFinite FindNotFinite(std::vector<int> replicas, const Layout& layout, int passes,
                        StepLoader& loader) {
  NotFinite found{.inputs = DescribeInputs(layout, passes, loader)};
  if (layout.rank != 0) return found;
  const bool is_loss = !replicas.empty();
  if (!is_loss) {
    replicas.resize(layout.replicas);
    std::iota(replicas.begin(), replicas.end(), 0);
  }
  std::vector<int64_t> indices;
  for (const int replica : replicas) {
    std::ranges::copy(loader.Indices(replica), std::back_inserter(indices));
  }
  found.origin = (is_loss ? "The loss came from " : "The loss was finite. The step had ") +
                 Describe(indices, replicas);
  return found;
}

}  // namespace ballast
