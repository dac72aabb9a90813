#include "python/binding/python_calls.h"

#include "worker/engine/session/worker.h"

namespace ballast {
namespace {

py::object ErrorType(const char* name) { return py::module_::import("ballast._errors").attr(name); }

}  // namespace

Retained Retain(py::object object) {
  return {new py::object(std::move(object)), [](py::object* each) {
            const py::gil_scoped_acquire gil;
            delete each;
          }};
}

py::object Text(const std::string& bytes) {
  return py::bytes(bytes).attr("decode")("utf-8", "replace");
}

void ThrowForEngine(const py::error_already_set& error) {
  if (error.matches(ErrorType("Abandoned"))) throw Abandoned();
  if (error.matches(py::module_::import("torch").attr("OutOfMemoryError"))) {
    C10_THROW_ERROR(OutOfMemoryError, std::string(py::str(error.value())));
  }
  const std::string text = py::str(ErrorType("describe")(error.value()));
  if (error.matches(ErrorType("PermanentError"))) throw PermanentError(text);
  throw ProgramError(text, [error] { throw error; });
}

void ThrowForPython() {
  try {
    throw;
  } catch (const ProgramError& error) {
    error.RethrowOriginal();
  } catch (const Abandoned&) {
    PyErr_SetNone(ErrorType("Abandoned").ptr());
  } catch (const Interrupted&) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const PermanentError& error) {
    py::set_error(ErrorType("PermanentError"), Text(MessageOf(error)));
  } catch (const c10::OutOfMemoryError& error) {
    py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), Text(MessageOf(error)));
  } catch (const std::exception& error) {
    py::set_error(ErrorType("Error"), Text(MessageOf(error)));
  }
  throw py::error_already_set();
}

}  // namespace ballast
