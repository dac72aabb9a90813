// The bytes of TensorBoard's event files: a header, and then any of the others.
#pragma once

#include <string>

#include "ballast/v1/job.pb.h"

namespace ballast::tensorboard {

// A name that TensorBoard reads, and that sorts after those of earlier calls.
std::string NewFileName();

std::string Header();

std::string Scalars(const ballast::v1::Point& point);

// Has readers forget the steps after this one.
std::string RewindTo(int64_t step);

}  // namespace ballast::tensorboard
