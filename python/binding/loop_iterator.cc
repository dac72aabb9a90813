#include "python/binding/loop_iterator.h"

#include <array>

namespace ballast {
namespace {

struct LoopIterator {
  PyObject base;
  PyObject* generator;
};

bool unwinding = false;

PyObject*& GeneratorOf(PyObject* self) { return reinterpret_cast<LoopIterator*>(self)->generator; }

PyObject* Next(PyObject* self) { return PyIter_Next(GeneratorOf(self)); }

void Free(PyObject* self) {
  unwinding = PyErr_Occurred() != nullptr;
  Py_XDECREF(GeneratorOf(self));
  unwinding = false;
  PyTypeObject* type = Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

}  // namespace

void DefineLoopIterator(py::module_& module) {
  static auto slots =
      std::to_array<PyType_Slot>({{Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
                                  {Py_tp_iternext, reinterpret_cast<void*>(Next)},
                                  {Py_tp_dealloc, reinterpret_cast<void*>(Free)},
                                  {0, nullptr}});
  static PyType_Spec spec{"ballast.StepIterator", sizeof(LoopIterator), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  auto* const type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (type == nullptr) throw py::error_already_set();
  module.def("watch_iterator", [type](py::iterator generator) {
    auto wrapper = py::reinterpret_steal<py::object>(PyType_GenericAlloc(type, 0));
    if (!wrapper) throw py::error_already_set();
    GeneratorOf(wrapper.ptr()) = generator.release().ptr();
    return wrapper;
  });
  module.def("is_unwinding", [] { return unwinding; });
}

}  // namespace ballast
