#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "ballast/v1/agent_service.pb.h"
#include "ballast/v1/job.pb.h"

namespace ballast {

// The chunk's lines as a terminal would leave them, each with where it begins in the worker's
// output. Only the last can be unfinished. Gloo's reports of its connections are left out.
std::vector<std::pair<int64_t, v1::LogLine>> SplitLines(const v1::LogChunk& chunk);

}  // namespace ballast
