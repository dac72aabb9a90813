#pragma once

#include <absl/status/statusor.h>

#include "ballast/record/v1/run.pb.h"

namespace ballast {

// The certificate names 127.0.0.1, because each node reaches the coordinator through a port of its
// own. Only a holder of the run's key can present it.
absl::StatusOr<record::v1::RunSecrets> MakeRunSecrets();

}  // namespace ballast
