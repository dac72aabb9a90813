// A folder that torch.distributed.checkpoint (DCP) wrote, as an FSDP run does.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/import/dcp_chunks.h"
#include "checkpoint/import/saved_object.h"

namespace ballast::dcp {

// Whether a folder with these files is one, finished or not.
bool Recognises(const std::vector<std::string>& names);

// Checks the index against the files' sizes. The tensors' bytes are read when they are asked for.
absl::StatusOr<SavedObject> OpenFolder(const OpenFile& open);

}  // namespace ballast::dcp
