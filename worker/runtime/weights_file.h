#pragma once

#include <memory>

#include "worker/interface/weights_file.h"

namespace ballast {

std::unique_ptr<WeightsFile> OpenWeightsFile(const WeightsSource& source);

}  // namespace ballast
