#include "common/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "common/get_env.h"
#include "common/status.h"
#include "common/text.h"

namespace ballast {

namespace fs = std::filesystem;

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

absl::Status FileError(std::string_view verb, const fs::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " ", path.string()));
}

absl::StatusOr<Descriptor> OpenFile(const fs::path& path, int flags, mode_t mode) {
  Descriptor file(open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!file) return FileError("open", path);
  return file;
}

absl::StatusOr<size_t> ReadAt(const Descriptor& file, int64_t offset, std::span<char> into) {
  size_t done = 0;
  while (done < into.size()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(
        file.get(), into.data() + done, into.size() - done, offset + static_cast<int64_t>(done)));
    if (count < 0) return absl::ErrnoToStatus(errno, "read failed");
    if (count == 0) break;
    done += count;
  }
  return done;
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, size_t limit) {
  ASSIGN_OR_RETURN(const Descriptor file, OpenFile(path, O_RDONLY));
  std::string text;
  std::array<char, 65536> buffer;
  while (true) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), buffer.data(), buffer.size()));
    if (count < 0) return FileError("read", path);
    if (count == 0) return text;
    text.append(buffer.data(), count);
    if (text.size() > limit) {
      return absl::OutOfRangeError(absl::StrCat(path.string(), " is larger than the limit of ",
                                                HumanBytes(static_cast<int64_t>(limit))));
    }
  }
}

absl::Status SyncFolder(const fs::path& path) {
  ASSIGN_OR_RETURN(const Descriptor folder,
                   OpenFile(path.empty() ? "." : path, O_RDONLY | O_DIRECTORY));
  return fsync(folder.get()) == 0 ? absl::OkStatus() : FileError("sync", path);
}

absl::Status MakeFolders(const fs::path& path, mode_t mode) {
  std::error_code ignored;
  if (path.empty() || fs::is_directory(path, ignored)) return absl::OkStatus();
  RETURN_IF_ERROR(MakeFolders(path.parent_path(), mode));
  if (mkdir(path.c_str(), mode) != 0 && errno != EEXIST) return FileError("create", path);
  return SyncFolder(path.parent_path());
}

absl::StatusOr<AtomicFile> AtomicFile::Create(fs::path target, mode_t mode) {
  fs::path draft =
      target.parent_path() / absl::StrCat(".", target.filename().string(), ".", RandomHex(8));
  Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file) return FileError("write", target);
  return AtomicFile(std::move(target), std::move(draft), std::move(file));
}

AtomicFile::~AtomicFile() {
  if (file_) unlink(draft_.c_str());
}

absl::Status AtomicFile::Append(std::string_view data) {
  while (!data.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(file_.get(), data.data(), data.size()));
    if (count < 0) return FileError("write", target_);
    data.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status AtomicFile::Commit() {
  if (fsync(file_.get()) != 0) return FileError("sync", target_);
  if (rename(draft_.c_str(), target_.c_str()) != 0) return FileError("write", target_);
  file_ = Descriptor();
  return SyncFolder(target_.parent_path());
}

// A hard link, because that is atomic on NFS too.
absl::Status AtomicFile::CommitIfAbsent() {
  if (fsync(file_.get()) != 0) return FileError("sync", target_);
  if (link(draft_.c_str(), target_.c_str()) != 0) return FileError("make the hard link", target_);
  file_ = Descriptor();  // First, or NFS would rename the open file.
  unlink(draft_.c_str());
  return SyncFolder(target_.parent_path());
}

absl::Status WriteFileAtomically(const fs::path& path, std::string_view data, mode_t mode) {
  ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(path, mode));
  RETURN_IF_ERROR(file.Append(data));
  return file.Commit();
}

absl::StatusOr<Descriptor> LockFile(const fs::path& path, LockMode mode) {
  ASSIGN_OR_RETURN(Descriptor file, OpenFile(path, O_RDWR | O_CREAT, 0600));
  int operation = mode == LockMode::kShared ? LOCK_SH : LOCK_EX;
  if (mode == LockMode::kTry) operation |= LOCK_NB;
  if (TEMP_FAILURE_RETRY(flock(file.get(), operation)) != 0) return FileError("lock", path);
  return file;
}

fs::path BallastHome() {
  std::error_code ignored;
  const fs::path home = GetEnv("BALLAST_HOME", GetEnv("HOME", ".") + "/.ballast");
  return fs::weakly_canonical(fs::absolute(home, ignored), ignored);
}

fs::path ProgramFolder() {
  std::error_code ignored;
  return fs::read_symlink("/proc/self/exe", ignored).parent_path();
}

}  // namespace ballast
