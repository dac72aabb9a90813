#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "ballast/v1/checkpoint.pb.h"
#include "checkpoint/byte_progress.h"

namespace ballast {

// Writes what FindWeights finds as a checkpoint at `uri`, where nothing may be yet.
absl::StatusOr<v1::ImportReport> Import(const v1::InitFrom& from, const std::string& uri,
                                        const ByteProgress& progress = nullptr);

}  // namespace ballast
