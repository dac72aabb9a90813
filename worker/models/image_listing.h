// Which files in a folder of images are samples, and of which class and split.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace ballast {

struct LabelledFile {
  std::string path;
  int64_t label = 0;

  auto operator<=>(const LabelledFile&) const = default;
};

struct ImageListing {
  // In the order of their names.
  std::vector<std::string> classes;
  // In the order of their paths. There may be none for evaluation.
  std::vector<LabelledFile> training;
  std::vector<LabelledFile> evaluation;
  // For the user: the classes and their sizes, and what was left out, which may be nothing.
  std::string summary;
  std::string left_out;
};

// Lists ROOT/SPLIT/CLASS/..., or else ROOT/CLASS/... for training alone. docs/job-spec.md has the
// names of splits. Throws PermanentError for splits that cannot be used.
ImageListing ListImages(const std::filesystem::path& root);

}  // namespace ballast
