#pragma once

#include "python/binding/python_calls.h"

namespace ballast {

// Adds `watch_iterator`, which wraps a generator, and `is_unwinding`, which that generator can ask
// as it is closed. Python hides an exception in flight from every finalizer written in Python.
void DefineLoopIterator(py::module_& module);

}  // namespace ballast
