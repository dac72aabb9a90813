// Saving. Each worker writes the files of its share, in any order. A file appears only once it is
// whole, and its header carries its checksums, so the first worker can write the manifest when it
// finds all the files. The manifest is the commit point. The others wait to see it, because some
// stores allow one write a second to a name.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string_view>

#include "checkpoint/plan.h"
#include "checkpoint/store/store.h"

namespace ballast {

// `data` is the bytes of the file's pieces, end to end. The file is this header and then those.
std::string HeaderFor(const Plan& plan, int file, std::string_view data);

absl::Status WriteFile(Store& store, const Plan& plan, int file, std::string_view data);

// Returns the durable manifest, or nothing while a file is missing. `details` has the manifest's
// fields that the plan does not know.
absl::StatusOr<std::optional<v1::Manifest>> TryToComplete(
    Store& store, const Plan& plan, const v1::Manifest& details,
    const Store::OnProgress& on_progress = [] {});

// Returns the durable manifest, or nothing while the first worker has not written it.
absl::StatusOr<std::optional<v1::Manifest>> FindManifest(Store& store);

}  // namespace ballast
