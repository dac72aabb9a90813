#include "workdir/archive.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>
#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <openssl/sha.h>
#include <unistd.h>

#include <array>

#include "common/files.h"
#include "common/status.h"
#include "common/text.h"
#include "workdir/ignore_rules.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

using Archive = std::unique_ptr<archive, decltype(&archive_free)>;

absl::Status Check(const Archive& handle, la_ssize_t result) {
  if (result >= ARCHIVE_WARN && result != ARCHIVE_RETRY) return absl::OkStatus();
  const char* problem = archive_error_string(handle.get());
  return absl::DataLossError(problem != nullptr ? problem : "the archive is damaged");
}

// Relative paths, sorted. It stops at the limits, so a stray data set is refused quickly.
absl::StatusOr<std::set<std::string>> ListEntries(const fs::path& folder) {
  ASSIGN_OR_RETURN(const IgnoreRules rules, IgnoreRules::For(folder));
  std::set<std::string> names;
  int64_t bytes = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().lexically_relative(folder);
    const fs::file_status status = entry->symlink_status(error);
    if (fs::is_other(status) || rules.Ignores(name, fs::is_directory(status))) {
      entry.disable_recursion_pending();
      continue;
    }
    names.insert(name);
    if (fs::is_regular_file(status)) bytes += static_cast<int64_t>(entry->file_size(error));
    if (bytes > kMaxWorkdirBytes || names.size() > kMaxWorkdirEntries) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "passes the limit of %s or %d files at %s. It is for code: name data and outputs in "
          ".gitignore or .ballastignore",
          HumanBytes(kMaxWorkdirBytes), kMaxWorkdirEntries, name));
    }
  }
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read all of it");
  return names;
}

absl::Status AddEntry(const Archive& out, const fs::path& folder, const std::string& name) {
  const fs::path path = folder / name;
  struct stat info{};
  if (lstat(path.c_str(), &info) != 0) return FileError("read", path);
  const std::unique_ptr<archive_entry, decltype(&archive_entry_free)> entry(archive_entry_new(),
                                                                            archive_entry_free);
  archive_entry_copy_pathname(entry.get(), name.c_str());
  archive_entry_set_mode(entry.get(),
                         (info.st_mode & S_IFMT) | ((info.st_mode & S_IXUSR) != 0 ? 0755 : 0644));
  std::string data;
  if (S_ISLNK(info.st_mode)) {
    std::error_code ignored;
    archive_entry_copy_symlink(entry.get(), fs::read_symlink(path, ignored).c_str());
  } else if (S_ISREG(info.st_mode)) {
    ASSIGN_OR_RETURN(data, ReadFile(path, kMaxWorkdirBytes));
  }
  archive_entry_set_size(entry.get(), std::ssize(data));
  RETURN_IF_ERROR(Check(out, archive_write_header(out.get(), entry.get())));
  return Check(out, archive_write_data(out.get(), data.data(), data.size()));
}

absl::StatusOr<fs::path> PlaceInside(const fs::path& folder, archive_entry* entry) {
  const char* text = archive_entry_pathname(entry);
  const fs::path name = text != nullptr ? text : "";
  if (name.empty() || name.is_absolute() || std::ranges::count(name, fs::path("..")) > 0 ||
      archive_entry_hardlink(entry) != nullptr) {
    return absl::InvalidArgumentError("an entry points outside its folder: " + name.string());
  }
  std::error_code error;
  fs::create_directories((folder / name).parent_path(), error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot unpack " + name.string());
  return folder / name;
}

absl::Status ExtractFile(const Archive& in, archive_entry* entry, const fs::path& path) {
  const mode_t mode = (archive_entry_perm(entry) & S_IXUSR) != 0 ? 0777 : 0666;
  ASSIGN_OR_RETURN(const Descriptor file, OpenFile(path, O_WRONLY | O_CREAT | O_EXCL, mode));
  return Check(in, archive_read_data_into_fd(in.get(), file.get()));
}

}  // namespace

absl::StatusOr<std::string> PackWorkdir(const fs::path& folder) {
  std::error_code error;
  const fs::path root = fs::canonical(folder, error);
  if (error || !fs::is_directory(root, error)) return absl::NotFoundError("is not a folder");
  ASSIGN_OR_RETURN(const std::set<std::string> names, ListEntries(root));

  std::string bytes;
  const Archive out(archive_write_new(), archive_free);
  // This format keeps names as bytes, whatever the locale.
  archive_write_set_format_gnutar(out.get());
  archive_write_add_filter_gzip(out.get());
  archive_write_set_filter_option(out.get(), "gzip", "timestamp", nullptr);
  archive_write_set_bytes_in_last_block(out.get(), 1);
  const auto append = [](archive*, void* to, const void* data, size_t size) {
    static_cast<std::string*>(to)->append(static_cast<const char*>(data), size);
    return static_cast<la_ssize_t>(size);
  };
  RETURN_IF_ERROR(Check(out, archive_write_open(out.get(), &bytes, nullptr, append, nullptr)));
  for (const std::string& name : names) RETURN_IF_ERROR(AddEntry(out, root, name));
  RETURN_IF_ERROR(Check(out, archive_write_close(out.get())));
  return bytes;
}

absl::Status UnpackWorkdir(std::string_view archive, const fs::path& folder) {
  const Archive in(archive_read_new(), archive_free);
  archive_read_support_filter_gzip(in.get());
  archive_read_support_format_tar(in.get());
  RETURN_IF_ERROR(Check(in, archive_read_open_memory(in.get(), archive.data(), archive.size())));

  // Links are made last, when all folders are there, so that nothing is written through one.
  std::map<fs::path, std::string> links;
  int64_t room = kMaxWorkdirBytes;
  archive_entry* entry = nullptr;
  for (int count = 0;; ++count) {
    const int result = archive_read_next_header(in.get(), &entry);
    if (result == ARCHIVE_EOF) break;
    RETURN_IF_ERROR(Check(in, result));
    room -= std::max<int64_t>(0, archive_entry_size(entry));
    if (room < 0 || count == kMaxWorkdirEntries) {
      return absl::InvalidArgumentError("it unpacks to more than the limit");
    }
    ASSIGN_OR_RETURN(const fs::path path, PlaceInside(folder, entry));
    if (archive_entry_filetype(entry) == AE_IFDIR) {
      if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) return FileError("create", path);
    } else if (const char* target = archive_entry_symlink(entry)) {
      links[path] = target;
    } else {
      RETURN_IF_ERROR(ExtractFile(in, entry, path));
    }
  }
  for (const auto& [path, target] : links) {
    if (symlink(target.c_str(), path.c_str()) != 0) return FileError("create", path);
  }
  return absl::OkStatus();
}

std::string WorkdirDigest(std::string_view archive) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> sum{};
  SHA256(reinterpret_cast<const unsigned char*>(archive.data()), archive.size(), sum.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(sum.data()), sum.size()});
}

absl::StatusOr<std::string> WorkdirFileName(const std::string& digest) {
  if (digest.size() != 2 * SHA256_DIGEST_LENGTH ||
      digest.find_first_not_of("0123456789abcdef") != std::string::npos) {
    return absl::InvalidArgumentError("workdir_digest: must be what PutWorkdir returned");
  }
  return absl::StrCat("workdir-", digest, ".tar.gz");
}

}  // namespace ballast
