#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>

struct git_repository;

namespace ballast {

// What does not travel with a folder: what Git would ignore there, whether or not it is in a
// repository, and what its .ballastignore names in the same syntax.
class IgnoreRules {
 public:
  // `folder` is canonical.
  static absl::StatusOr<IgnoreRules> For(const std::filesystem::path& folder);

  // `name` is relative to the folder.
  bool Ignores(const std::string& name, bool is_folder) const;

 private:
  using Repository = std::shared_ptr<git_repository>;

  static absl::StatusOr<Repository> NewScratchRepository(const std::filesystem::path& workdir);

  Repository git_;
  // From the root of `git_` to the folder.
  std::string prefix_;
  Repository own_;
};

}  // namespace ballast
