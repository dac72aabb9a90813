#include "workdir/ignore_rules.h"

#include <git2.h>

#include <cstdlib>

#include "common/files.h"
#include "common/get_env.h"
#include "common/status.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

absl::Status Check(int result) {
  if (result >= 0) return absl::OkStatus();
  return absl::UnknownError(absl::StrCat("cannot read ignore files: ", git_error_last()->message));
}

bool Matches(git_repository* repository, const std::string& path) {
  int ignored = 0;
  return git_ignore_path_is_ignored(&ignored, repository, path.c_str()) == 0 && ignored != 0;
}

// Git does not ignore what it tracks.
bool IsTracked(git_repository* repository, const std::string& path) {
  git_index* index = nullptr;
  if (git_repository_index(&index, repository) != 0) return false;
  const int result = path.ends_with('/') ? git_index_find_prefix(nullptr, index, path.c_str())
                                         : git_index_find(nullptr, index, path.c_str());
  git_index_free(index);
  return result == 0;
}

}  // namespace

// libgit2 matches only within a repository, so this makes a temporary one.
absl::StatusOr<IgnoreRules::Repository> IgnoreRules::NewScratchRepository(const fs::path& workdir) {
  std::string home = GetEnv("TMPDIR", "/tmp") + "/ballast-XXXXXX";
  if (mkdtemp(home.data()) == nullptr) return FileError("create", home);
  git_repository* opened = nullptr;
  const int result = git_repository_init(&opened, home.c_str(), /*is_bare=*/0);
  Repository repository(opened, [home](git_repository* each) {
    git_repository_free(each);
    std::error_code ignored;
    fs::remove_all(home, ignored);
  });
  RETURN_IF_ERROR(Check(result));
  if (!workdir.empty())
    RETURN_IF_ERROR(Check(git_repository_set_workdir(opened, workdir.c_str(), 0)));
  return repository;
}

absl::StatusOr<IgnoreRules> IgnoreRules::For(const fs::path& folder) {
  static const int kStarted = git_libgit2_init();
  RETURN_IF_ERROR(Check(kStarted));
  IgnoreRules rules;
  git_repository* found = nullptr;
  if (git_repository_open_ext(&found, folder.c_str(), 0, nullptr) == 0) {
    const Repository around(found, git_repository_free);
    const char* root = git_repository_workdir(found);
    const std::string prefix =
        root != nullptr ? folder.lexically_relative(root).string() + "/" : "";
    // A folder that its repository ignores was asked for all the same.
    if (prefix == "./" || (root != nullptr && !Matches(found, prefix))) {
      rules.git_ = around;
      rules.prefix_ = prefix == "./" ? "" : prefix;
    }
  }
  if (rules.git_ == nullptr) {
    ASSIGN_OR_RETURN(rules.git_, NewScratchRepository(folder));
  }

  ASSIGN_OR_RETURN(rules.own_, NewScratchRepository({}));
  const absl::StatusOr<std::string> text = ReadFile(folder / ".ballastignore", 1 << 20);
  if (!absl::IsNotFound(text.status())) RETURN_IF_ERROR(text.status());
  RETURN_IF_ERROR(Check(git_ignore_add_rule(rules.own_.get(), ".git\n__pycache__/\n")));
  RETURN_IF_ERROR(Check(git_ignore_add_rule(rules.own_.get(), text.value_or("").c_str())));
  return rules;
}

bool IgnoreRules::Ignores(const std::string& name, bool is_folder) const {
  const std::string path = is_folder ? name + "/" : name;
  return Matches(own_.get(), path) ||
         (Matches(git_.get(), prefix_ + path) && !IsTracked(git_.get(), prefix_ + path));
}

}  // namespace ballast
