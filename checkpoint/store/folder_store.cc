#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "checkpoint/store/store.h"
#include "common/files.h"
#include "common/status.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

constexpr size_t kWriteBytes = 8 << 20;

class FolderStore final : public Store {
 public:
  explicit FolderStore(fs::path folder) : folder_(std::move(folder)) {}

  absl::Status Put(std::string_view name, std::span<const std::string_view> pieces,
                   const OnProgress& on_progress) override {
    RETURN_IF_ERROR(MakeFolders(folder_));
    ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(folder_ / name));
    for (const std::string_view piece : pieces) {
      for (size_t start = 0; start < piece.size(); start += kWriteBytes) {
        RETURN_IF_ERROR(file.Append(piece.substr(start, kWriteBytes)));
        on_progress();
      }
    }
    RETURN_IF_ERROR(file.Commit());
    // Another writer may have made the folder and not yet synced its parent.
    return SyncFolder(folder_.parent_path());
  }

  absl::Status Create(std::string_view name, std::string_view bytes) override {
    RETURN_IF_ERROR(MakeFolders(folder_));
    ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(folder_ / name, 0600));
    RETURN_IF_ERROR(file.Append(bytes));
    return file.CommitIfAbsent();
  }

  absl::Status Copy(const std::string& uri, std::string_view name) override {
    RETURN_IF_ERROR(MakeFolders(folder_));
    const fs::path path = folder_ / name;
    if (link(uri.c_str(), path.c_str()) != 0) return FileError("make the hard link", path);
    // The count of links belongs to the file.
    ASSIGN_OR_RETURN(const Descriptor file, OpenFile(path, O_RDONLY));
    if (fsync(file.get()) != 0) return FileError("sync", path);
    return Sync();
  }

  absl::Status Sync() override {
    RETURN_IF_ERROR(SyncFolder(folder_));
    return SyncFolder(folder_.parent_path());
  }

  absl::Status Read(std::string_view name, int64_t offset, std::span<char> into) override {
    const fs::path path = folder_ / name;
    ASSIGN_OR_RETURN(const Descriptor file, OpenFile(path, O_RDONLY));
    const absl::StatusOr<size_t> count = ReadAt(file, offset, into);
    RETURN_IF_ERROR(Annotate(count.status(), path.string()));
    if (*count < into.size()) return absl::DataLossError(path.string() + " is cut short");
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> Size(std::string_view name) override {
    struct stat info{};
    if (stat((folder_ / name).c_str(), &info) != 0) return FileError("read", folder_ / name);
    return info.st_size;
  }

  void DropCache(std::string_view name) override {
    const absl::StatusOr<Descriptor> file = OpenFile(folder_ / name, O_RDONLY);
    if (file.ok()) posix_fadvise(file->get(), 0, 0, POSIX_FADV_DONTNEED);
  }

  absl::StatusOr<std::vector<std::string>> List() override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder_, error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error && error != std::errc::no_such_file_or_directory) {
      return absl::ErrnoToStatus(error.value(), "cannot list " + folder_.string());
    }
    std::ranges::sort(names);
    return names;
  }

  absl::Status Delete(std::string_view name) override {
    if (unlink((folder_ / name).c_str()) != 0 && errno != ENOENT) {
      return FileError("delete", folder_ / name);
    }
    rmdir(folder_.c_str());  // Fails, as it should, while anything is left.
    return absl::OkStatus();
  }

 private:
  fs::path folder_;
};

}  // namespace

std::unique_ptr<Store> OpenFolderStore(const std::string& path) {
  return std::make_unique<FolderStore>(path);
}

}  // namespace ballast
