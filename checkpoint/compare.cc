#include "checkpoint/compare.h"

#include <absl/strings/str_cat.h>

#include <map>

#include "checkpoint/manifest.h"
#include "common/text.h"

namespace ballast {
namespace {

constexpr size_t kMostProblemsShown = 8;

}  // namespace

v1::CheckpointDiff Diff(const v1::Manifest& first, const v1::Manifest& second) {
  std::map<std::string, std::pair<const v1::TensorEntry*, const v1::TensorEntry*>> pairs;
  for (const v1::TensorEntry& tensor : first.tensors()) pairs[tensor.name()].first = &tensor;
  for (const v1::TensorEntry& tensor : second.tensors()) pairs[tensor.name()].second = &tensor;

  v1::CheckpointDiff diff;
  for (const auto& [name, pair] : pairs) {
    const auto [a, b] = pair;
    v1::TensorDiff tensor;
    tensor.set_name(name);
    if (a != nullptr) tensor.set_first(InfoOf(*a).Type());
    if (b != nullptr) tensor.set_second(InfoOf(*b).Type());
    if (a == nullptr || b == nullptr || tensor.first() != tensor.second() ||
        a->checksum() != b->checksum()) {
      *diff.add_tensors() = std::move(tensor);
    }
  }
  diff.set_equal(diff.tensors().empty());
  return diff;
}

absl::Status CheckSameTensors(const v1::Manifest& manifest, std::span<const TensorInfo> wanted) {
  std::map<std::string, std::string> unclaimed;
  for (const v1::TensorEntry& tensor : manifest.tensors()) {
    unclaimed[tensor.name()] = InfoOf(tensor).Type();
  }
  std::vector<std::string> problems;
  std::vector<std::string> missing;
  for (const TensorInfo& tensor : wanted) {
    const auto saved = unclaimed.extract(tensor.name);
    if (saved.empty()) {
      missing.push_back(tensor.name);
    } else if (saved.mapped() != tensor.Type()) {
      problems.push_back(absl::StrCat(tensor.name, " is ", saved.mapped(),
                                      " in the checkpoint and ", tensor.Type(), " in the program"));
    }
  }
  std::vector<std::string> extra;
  extra.reserve(unclaimed.size());
  for (const auto& [name, type] : unclaimed) extra.push_back(name);
  for (const std::string& name : missing) {
    const std::string near = problems.size() < kMostProblemsShown ? Nearest(name, extra) : "";
    problems.push_back(absl::StrCat(name, " is missing from the checkpoint",
                                    near.empty() ? "" : " (it has " + near + ")"));
  }
  for (const std::string& name : extra) problems.push_back(name + " is not in the program");
  if (problems.empty()) return absl::OkStatus();

  std::string text = problems[0];
  for (size_t i = 1; i < std::min(problems.size(), kMostProblemsShown); ++i) {
    absl::StrAppend(&text, "; ", problems[i]);
  }
  if (problems.size() > kMostProblemsShown) {
    absl::StrAppend(&text, "; and ", problems.size() - kMostProblemsShown, " more");
  }
  return absl::FailedPreconditionError(text);
}

}  // namespace ballast
