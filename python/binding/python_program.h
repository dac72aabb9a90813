#pragma once

#include <pybind11/pytypes.h>

#include <memory>

#include "worker/engine/device/device.h"
#include "worker/engine/program.h"
#include "worker/interface/settings.h"

namespace ballast {

// Wraps the ballast._program.Program that `factory` returns. The engine runs without the GIL, and
// each call into Python takes it.
std::unique_ptr<Program> MakePythonProgram(pybind11::handle factory, const Settings& settings,
                                           const Device& device);

}  // namespace ballast
