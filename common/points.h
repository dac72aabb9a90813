#pragma once

#include <string>

#include "ballast/v1/job.pb.h"

namespace ballast {

// Whether two runs began a step with other parameters. False if either has no fingerprint of it.
bool FingerprintsDiffer(const v1::Point& one, const v1::Point& other);

// The first loss, gradient norm or rate in which two runs' step differs, with both values. Empty if
// there is none. Other metrics are the program's, and may be times.
std::string DifferenceInValues(const v1::Point& one, const v1::Point& other);

}  // namespace ballast
