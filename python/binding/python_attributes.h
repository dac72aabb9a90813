#pragma once

#include <memory>

#include "python/binding/python_calls.h"
#include "worker/engine/tracked.h"

namespace ballast {

// Watches the containers that can be reached from the roots of a ballast._modules.Modules. It is
// asked whenever a replica yields, which is why it is not written in Python. With the GIL.
std::unique_ptr<Attributes> WatchPythonAttributes(const py::object& modules);

}  // namespace ballast
