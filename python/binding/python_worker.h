#pragma once

#include "python/binding/python_calls.h"

namespace ballast {

// Adds the class Worker, and what its methods take and return.
void DefineWorker(py::module_& module);

}  // namespace ballast
