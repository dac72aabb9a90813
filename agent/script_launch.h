// What a plain script needs from its agent.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>

#include "ballast/v1/agent_service.pb.h"
#include "common/spawn.h"

namespace ballast {

// A TCP port that the system gives to nobody else while this lives. A script can still listen on
// it, with SO_REUSEADDR as PyTorch's store does.
struct ReservedPort {
  Descriptor socket;
  int number = 0;
};

absl::StatusOr<ReservedPort> ReservePort();

// Whether the process is rank 0 of the job's first start, and so leaves the store probe for all
// that follow.
bool LeavesStoreProbe(const v1::ScriptPlace& place, const Environment& environment);

// Makes the script's folder in the store, and checks that the node can write there and sees that
// probe. `scratch` is a file that it may use.
absl::Status CheckScriptStore(const v1::Assignment& assignment, const std::string& node,
                              const Environment& environment, const std::filesystem::path& scratch);

// Adds the variables that torchrun would. A script writes its last error to `error_file`.
void AddScriptEnvironment(const v1::Assignment& assignment, const std::filesystem::path& error_file,
                          Environment& environment);

}  // namespace ballast
