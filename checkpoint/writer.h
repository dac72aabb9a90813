// Saving. Each worker writes the files of its share, in any order, and then tries to complete the
// checkpoint. A file appears only once it is whole, and its header carries its checksums, so
// whoever finds all the files can write the manifest. The manifest is the commit point.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string_view>

#include "checkpoint/plan.h"
#include "checkpoint/store/store.h"

namespace ballast {

// `data` is the bytes of the file's pieces, end to end.
absl::Status WriteFile(
    Store& store, const Plan& plan, int file, std::string_view data,
    const Store::OnProgress& on_progress = [] {});

// Returns the durable manifest, or nothing while a file is missing. `details` has the manifest's
// fields that the plan does not know. Several workers may succeed.
absl::StatusOr<std::optional<v1::Manifest>> TryToComplete(
    Store& store, const Plan& plan, const v1::Manifest& details,
    const Store::OnProgress& on_progress = [] {});

}  // namespace ballast
