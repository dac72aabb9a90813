#include "checkpoint/catalog.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <fnmatch.h>

#include <algorithm>
#include <limits>

#include "checkpoint/manifest.h"
#include "checkpoint/store/store.h"
#include "checkpoint/store_probe.h"
#include "common/proto.h"
#include "common/status.h"

namespace ballast {
namespace {

constexpr std::string_view kStoreProbePrefix = ".witness-";
constexpr std::string_view kRollbackPrefix = ".rollback-g";

std::string NameOf(const SaveId& id) {
  return absl::StrFormat("step-%09d-g%d%s", id.step, id.generation,
                         id.lone_worker < 0 ? "" : absl::StrCat("-w", id.lone_worker));
}

std::optional<SaveId> Parse(const std::string& name) {
  std::vector<std::string_view> parts = absl::StrSplit(name, '-');
  SaveId id;
  if (parts.size() < 3 || !absl::SimpleAtoi(parts[1], &id.step) ||
      !absl::SimpleAtoi(absl::StripPrefix(parts[2], "g"), &id.generation) ||
      (parts.size() > 3 && !absl::SimpleAtoi(absl::StripPrefix(parts[3], "w"), &id.lone_worker)) ||
      NameOf(id) != name) {
    return std::nullopt;
  }
  return id;
}

bool IsPartOrDraft(const std::string& name) {
  return std::ranges::any_of(
      std::array{"part-?????.safetensors", ".part-?????.safetensors.*", ".manifest.json.*",
                 ".writing-*", "..writing-*"},
      [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; });
}

}  // namespace

absl::Status DeleteSave(const std::string& uri) {
  const std::unique_ptr<Store> store = OpenStore(uri);
  RETURN_IF_ERROR(store->Delete(kManifestName));
  ASSIGN_OR_RETURN(const std::vector<std::string> names, store->List());
  for (const std::string& name : names) {
    if (IsPartOrDraft(name)) RETURN_IF_ERROR(store->Delete(name));
  }
  return absl::OkStatus();
}

std::string SaveId::Uri(const std::string& folder) const {
  return absl::StrCat(folder, "/", NameOf(*this));
}

absl::StatusOr<std::vector<SaveId>> ListSaves(const std::string& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, OpenStore(folder)->List());
  std::vector<SaveId> saves;
  for (const std::string& name : names) {
    if (const std::optional<SaveId> id = Parse(name)) saves.push_back(*id);
  }
  std::ranges::sort(saves);
  return saves;
}

std::string StoreProbeName(int worker) { return absl::StrCat(kStoreProbePrefix, worker); }

std::string RollbackNoteName(int64_t generation) {
  return absl::StrCat(kRollbackPrefix, generation);
}

std::optional<int64_t> RollbackNoteGeneration(std::string_view name) {
  int64_t generation = 0;
  if (!absl::ConsumePrefix(&name, kRollbackPrefix) || !absl::SimpleAtoi(name, &generation)) {
    return std::nullopt;
  }
  return generation;
}

std::string ProgressMarkName(int rank, int count) {
  return absl::StrCat(".writing-", rank, "-", count);
}

absl::Status DeleteSaves(const std::string& folder, std::span<const std::string> keep) {
  const SaveId all{.generation = std::numeric_limits<int64_t>::max()};
  RETURN_IF_ERROR(Sweep(ScriptProbeFolder(folder), all, {}));
  RETURN_IF_ERROR(Sweep(folder, all, keep));
  const std::unique_ptr<Store> store = OpenStore(folder);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, store->List());
  for (const std::string& name : names) {
    if (keep.empty() && fnmatch("workdir-*.tar.gz", name.c_str(), 0) == 0) {
      RETURN_IF_ERROR(store->Delete(name));
    }
  }
  return absl::OkStatus();
}

absl::Status Sweep(const std::string& folder, SaveId newest, std::span<const std::string> keep) {
  const std::unique_ptr<Store> store = OpenStore(folder);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, store->List());
  const auto unwanted = [&](const std::string& name) {
    return !Contains(keep, folder + "/" + name);
  };
  for (const std::string& name : names) {
    const std::optional<SaveId> id = Parse(name);
    if (id && *id < newest && unwanted(name)) RETURN_IF_ERROR(DeleteSave(id->Uri(folder)));
  }
  // Last, because a folder goes with its last object.
  for (const std::string& name : names) {
    if ((name.starts_with(kStoreProbePrefix) && unwanted(name)) ||
        RollbackNoteGeneration(name).value_or(newest.generation) < newest.generation) {
      RETURN_IF_ERROR(store->Delete(name));
    }
  }
  return store->AbortUploads([&](const std::string& path) {
    const std::optional<SaveId> id = Parse(path.substr(0, path.find('/')));
    return id && *id < newest;
  });
}

}  // namespace ballast
