// A job's code, as a gzipped tar archive.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>
#include <string_view>

namespace ballast {

// For an archive, and for what is in it.
inline constexpr int64_t kMaxWorkdirBytes = 256 << 20;
inline constexpr int kMaxWorkdirEntries = 100'000;

// Leaves out what the ignore files name. Equal content gives equal bytes.
absl::StatusOr<std::string> PackWorkdir(const std::filesystem::path& folder);

// `folder` is empty. Whatever the archive says, nothing is written outside it.
absl::Status UnpackWorkdir(std::string_view archive, const std::filesystem::path& folder);

// SHA-256, in hexadecimal.
std::string WorkdirDigest(std::string_view archive);

// The archive's name wherever it is kept. Fails unless `digest` has the form of one.
absl::StatusOr<std::string> WorkdirFileName(const std::string& digest);

}  // namespace ballast
