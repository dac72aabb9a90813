#include "checkpoint/reuse.h"

#include <absl/strings/str_format.h>

#include <ranges>

#include "checkpoint/checksum.h"
#include "checkpoint/manifest.h"
#include "checkpoint/reader.h"
#include "common/parallel.h"
#include "common/status.h"

namespace ballast {
namespace {

// A difference gives DATA_LOSS.
absl::Status CompareStored(Store& store, const std::string& name, std::string_view header,
                           std::string_view data, const Store::OnProgress& on_progress) {
  ASSIGN_OR_RETURN(const int64_t size, store.Size(name));
  if (size != std::ssize(header) + std::ssize(data)) return absl::DataLossError("its size differs");
  // Or a file that is compared at every save would never be read from the disk again.
  store.DropCache(name);
  std::vector<std::pair<int64_t, std::string_view>> ranges = {{0, header}};
  for (int64_t start = 0; start < std::ssize(data); start += kChunkBytes) {
    ranges.emplace_back(std::ssize(header) + start, data.substr(start, kChunkBytes));
  }
  std::vector<std::string> buffers(store.parallel_reads());
  return ParallelFor(std::ssize(ranges), store.parallel_reads(), [&](int lane, int64_t index) {
    const auto [offset, expected] = ranges[index];
    buffers[lane].resize(expected.size());
    RETURN_IF_ERROR(store.Read(name, offset, buffers[lane]));
    on_progress();
    return buffers[lane] == expected ? absl::OkStatus() : absl::DataLossError("its bytes differ");
  });
}

}  // namespace

std::optional<FileReuse::Source> FileReuse::Find(const SaveId& save,
                                                 const std::string& header_checksum) {
  const absl::MutexLock lock(mutex_);
  if (unimplemented_) return std::nullopt;
  if (std::exchange(save_, save) != save) {
    sources_.clear();
    // The store is asked, because the last save may have been other workers'.
    const std::vector<SaveId> saves = ListSaves(folder_).value_or(std::vector<SaveId>());
    for (const SaveId& id : std::views::reverse(saves)) {
      if (id >= save) continue;
      const absl::StatusOr<v1::Manifest> manifest = ReadManifest(*OpenStore(id.Uri(folder_)));
      if (absl::IsNotFound(manifest.status()) || absl::IsDataLoss(manifest.status())) continue;
      if (!manifest.ok()) break;
      for (const v1::FileEntry& file : manifest->files()) {
        sources_[file.header_checksum()] = {id.Uri(folder_), file.name()};
      }
      break;
    }
    std::erase_if(tags_,
                  [&sources = sources_](const auto& tag) { return !sources.contains(tag.first); });
  }
  const auto found = sources_.find(header_checksum);
  return found == sources_.end() ? std::nullopt : std::optional(found->second);
}

absl::Status FileReuse::Copy(const Source& source, Store& store, const std::string& name,
                             std::string_view header, std::string_view data,
                             const Store::OnProgress& on_progress) {
  const std::string key = Checksum(header);
  const std::unique_ptr<Store> earlier = OpenStore(source.checkpoint);
  ASSIGN_OR_RETURN(const std::string tag, earlier->EntityTag(source.name));
  bool known = false;
  {
    const absl::MutexLock lock(mutex_);
    known = !tag.empty() && tags_[key] == tag;
  }
  if (!known) RETURN_IF_ERROR(CompareStored(*earlier, source.name, header, data, on_progress));
  RETURN_IF_ERROR(store.Copy(source.checkpoint + "/" + source.name, name));
  on_progress();
  std::string new_tag = store.EntityTag(name).value_or("");
  const absl::MutexLock lock(mutex_);
  tags_[key] = std::move(new_tag);
  return absl::OkStatus();
}

bool FileReuse::TryCopy(const SaveId& save, const std::string& name, std::string_view header,
                        std::string_view data, const Store::OnProgress& on_progress) {
  if (std::ssize(data) < kMinBytes) return false;
  const std::optional<Source> source = Find(save, Checksum(header));
  if (!source) return false;
  const std::string uri = save.Uri(folder_);
  const absl::Status status = Copy(*source, *OpenStore(uri), name, header, data, on_progress);
  if (absl::IsDataLoss(status)) {
    warn_(absl::StrFormat(
        "%s/%s is damaged (%s), so step %d writes it anew. Older checkpoints may share it: verify "
        "those that you need, and copy %s/%s over it",
        source->checkpoint, source->name, status.message(), save.step, uri, name));
  } else if (absl::IsUnimplemented(status) || absl::IsPermissionDenied(status)) {
    const absl::MutexLock lock(mutex_);
    // A permission may come back, so the next save asks again.
    sources_.clear();
    unimplemented_ |= absl::IsUnimplemented(status);
    if (!std::exchange(told_of_refusal_, true)) {
      warn_(absl::StrCat("files that have not changed are written again: ", status.message()));
    }
  }
  return status.ok();
}

}  // namespace ballast
