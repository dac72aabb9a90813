// A URI is a folder's path, or s3://BUCKET/PREFIX.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace ballast {

inline constexpr std::string_view kS3Scheme = "s3://";

inline bool IsS3(std::string_view uri) { return uri.starts_with(kS3Scheme); }

// With no slash at its end, and a path taken from `directory`.
inline std::string ResolveUri(const std::string& uri, const std::filesystem::path& directory) {
  std::string whole = IsS3(uri) ? uri : (directory / uri).lexically_normal().string();
  while (whole.size() > 1 && whole.ends_with('/')) whole.pop_back();
  return whole;
}

}  // namespace ballast
