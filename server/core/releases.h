// Workers of different releases of Ballast cannot train together, because what they exchange may
// differ. A job meets several while its nodes are upgraded one by one.
#pragma once

#include <string>

#include "server/core/draft.h"

namespace ballast {

// The job moves to a newer release once that has as many of its workers as the present one: the
// members save and leave, and the others go on from there. Until then those wait. It never moves
// back, and its nodes that have an older release are excluded.
void ChooseRelease(JobRecord& job, Draft& draft);

// Whether the ready worker may become a member now.
bool FitsRelease(const JobRecord& job, const WorkerRecord& worker);

// "; 2 of a newer release wait until ...", to follow what the job is doing. Or "".
std::string DescribeWaitingRelease(const JobRecord& job);

}  // namespace ballast
