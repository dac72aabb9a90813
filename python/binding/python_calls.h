// The engine runs without the GIL. These cross between it and Python, exceptions included.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <string>

namespace ballast {

namespace py = pybind11;

// An object that any thread may drop.
using Retained = std::shared_ptr<py::object>;
Retained Retain(py::object object);

// A file's names and a library's messages need not be UTF-8.
py::object Text(const std::string& bytes);

[[noreturn]] void ThrowForEngine(const py::error_already_set& error);
// In a handler.
[[noreturn]] void ThrowForPython();

template <typename Action>
auto InPython(const Action& action) {
  const py::gil_scoped_acquire gil;
  try {
    return action();
  } catch (const py::error_already_set& error) {
    ThrowForEngine(error);
  }
}

template <typename Action>
auto InEngine(const Action& action) {
  try {
    const py::gil_scoped_release released;
    return action();
  } catch (const std::exception&) {
    ThrowForPython();
  }
}

template <typename Result = void, typename... Arguments>
Result Call(const Retained& object, const char* method, const Arguments&... arguments) {
  return InPython([&] { return object->attr(method)(arguments...).template cast<Result>(); });
}

}  // namespace ballast
