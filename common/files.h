#pragma once

#include <absl/status/statusor.h>
#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace ballast {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// "cannot VERB PATH: reason", with the code that suits errno.
absl::Status FileError(std::string_view verb, const std::filesystem::path& path);

// open(2), with O_CLOEXEC added.
absl::StatusOr<Descriptor> OpenFile(const std::filesystem::path& path, int flags,
                                    mode_t mode = 0666);

// Reads until `into` is full or the file ends, and returns the count.
absl::StatusOr<size_t> ReadAt(const Descriptor& file, int64_t offset, std::span<char> into);

// Fails with OUT_OF_RANGE if there are more than `limit` bytes. Reads pipes too.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t limit);

// Creates a folder and its parents, so that they survive a power cut.
absl::Status MakeFolders(const std::filesystem::path& path, mode_t mode = 0777);

absl::Status SyncFolder(const std::filesystem::path& path);

// A file that appears whole or not at all. The data goes to a hidden file beside the target, and
// Commit does fsync, rename, and fsync of the folder. Without Commit nothing is left behind.
class AtomicFile {
 public:
  static absl::StatusOr<AtomicFile> Create(std::filesystem::path target, mode_t mode = 0666);
  AtomicFile(AtomicFile&&) = default;
  ~AtomicFile();

  absl::Status Append(std::string_view data);
  absl::Status Commit();
  // Fails with ALREADY_EXISTS in place of replacing the target.
  absl::Status CommitIfAbsent();

 private:
  AtomicFile(std::filesystem::path target, std::filesystem::path draft, Descriptor file)
      : target_(std::move(target)), draft_(std::move(draft)), file_(std::move(file)) {}

  std::filesystem::path target_;
  std::filesystem::path draft_;
  Descriptor file_;
};

absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view data,
                                 mode_t mode = 0666);

enum class LockMode : uint8_t { kWait, kTry, kShared };

// Holds flock(2) on `path` until the descriptor is closed or the process dies. With kTry, fails
// with UNAVAILABLE if another holds it.
absl::StatusOr<Descriptor> LockFile(const std::filesystem::path& path, LockMode mode);

// $BALLAST_HOME or ~/.ballast, as a canonical path.
std::filesystem::path BallastHome();

// The folder of the running program, where Ballast's other programs are too.
std::filesystem::path ProgramFolder();

}  // namespace ballast
