#pragma once

#include <absl/status/status.h>

#include <string>

namespace ballast {

// The store check of one worker: an empty file, by which nodes find out whether they can write to a
// folder and whether they share it. Errors name the node and what to do.
class StoreProbe {
 public:
  StoreProbe(std::string folder, std::string node, int worker)
      : folder_(std::move(folder)), node_(std::move(node)), worker_(worker) {}

  absl::Status Write() const;
  absl::Status Delete() const;
  // Fails with NOT_FOUND only if the other worker's probe is not there.
  absl::Status Find(int worker, const std::string& node) const;

 private:
  absl::Status Explain(const absl::Status& status) const;

  std::string folder_;
  std::string node_;
  int worker_;
};

// A plain script owns its folder, and may take any file there for a checkpoint. So its probes are
// in this one, beside it.
inline std::string ScriptProbeFolder(const std::string& folder) {
  const size_t name = folder.rfind('/') + 1;
  return folder.substr(0, name) + "." + folder.substr(name) + ".probe";
}

}  // namespace ballast
