// Python's objects, as the engine's interfaces. Each is made with the GIL, and takes it when
// called.
#pragma once

#include <memory>

#include "python/binding/python_calls.h"
#include "worker/engine/device/generators.h"
#include "worker/engine/tracked.h"
#include "worker/engine/train/pass.h"

namespace ballast {

// For a ballast._tracked.Tracked.
std::unique_ptr<TrackedModules> WrapModules(const py::object& tracked);
std::unique_ptr<TrackedState> WrapState(const py::object& tracked);

// For a ballast._loaders.Source.
std::unique_ptr<Source> WrapSource(const py::object& source);

// For the functions of ballast._passes.
LossFunction WrapLoss(const py::object& function);
std::function<std::string()> WrapOutput(const py::object& function);
PredictFunction WrapPredict(const py::object& function);

Generators::Others PythonGenerators();

// By key: the JSON of a module's extra state, and its tensors by name.
py::dict ToPython(const std::map<std::string, Snapshot>& extra_states);

}  // namespace ballast
