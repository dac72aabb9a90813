#include "python/binding/python_attributes.h"

#include <torch/csrc/autograd/python_variable.h>

#include <map>
#include <span>
#include <unordered_set>

namespace ballast {
namespace {

// Beyond these a container is a table or someone else's, and not a place for a pass's results.
constexpr int kDeepest = 4;
constexpr Py_ssize_t kMostItems = 1024;

// A container's members in order, with a mapping's keys and values in turn.
using Items = std::vector<py::object>;

bool IsMapping(py::handle container) {
  return PyDict_Check(container.ptr()) ||
         (!PyList_Check(container.ptr()) && py::hasattr(container, "items"));
}

template <typename Visitor>
void ForEachItem(py::handle container, const Visitor& visit) {
  PyObject* const object = container.ptr();
  if (PyDict_CheckExact(object)) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &value) != 0;) {
      visit(key);
      visit(value);
    }
  } else if (py::len(container) == 0) {
    return;
  } else if (IsMapping(container)) {
    for (const py::handle pair : container.attr("items")()) {
      for (const py::handle each : pair) visit(each);
    }
  } else {
    for (const py::handle each : container) visit(each);
  }
}

Items ItemsOf(py::handle container) {
  Items items;
  ForEachItem(container,
              [&](py::handle each) { items.push_back(py::reinterpret_borrow<py::object>(each)); });
  return items;
}

bool Holds(py::handle container, const Items& items) {
  // Most are a module's tables of hooks.
  if (items.empty() && PyDict_Check(container.ptr())) return PyDict_GET_SIZE(container.ptr()) == 0;
  size_t count = 0;
  bool same = true;
  ForEachItem(container, [&](py::handle each) {
    // TorchScript's tables make their keys anew.
    same = same && count < items.size() &&
           (each.is(items[count]) ||
            (py::isinstance<py::str>(each) && py::isinstance<py::str>(items[count]) &&
             each.equal(items[count])));
    ++count;
  });
  return same && count == items.size();
}

// In place, because hooks and closures may hold the container too.
void Fill(py::handle container, const Items& items) {
  if (py::hasattr(container, "clear")) container.attr("clear")();
  if (IsMapping(container)) {
    for (size_t i = 0; i < items.size(); i += 2) container[items[i]] = items[i + 1];
  } else {
    container.attr(PySet_Check(container.ptr()) ? "update" : "extend")(items);
  }
}

class Containers {
 public:
  explicit Containers(const py::object& modules)
      : modules_(modules),
        carried_(modules.attr("carried")),
        is_followed_(modules.attr("is_followed")),
        deque_(py::module_::import("collections").attr("deque")) {
    const auto [saved, unsaved] = modules.attr("roots")().cast<std::pair<Items, Items>>();
    for (const Items* roots : {&saved, &unsaved}) {
      for (const py::object& root : *roots) seen_.insert(root.ptr());
    }
    for (const py::object& root : saved) Add(root, 0);
    saved_cells_ = cells_.size();
    saved_tensors_ = tensors_.size();
    for (const py::object& root : unsaved) Add(root, 0);
  }

  const std::vector<at::Tensor>& tensors() const { return tensors_; }
  void CollectBuffers() const { modules_.attr("collect_buffers")(); }

  void Stash(int slot) {
    Changes changes;
    for (size_t i = 0; i < cells_.size(); ++i) {
      if (Holds(cells_[i].container, cells_[i].start)) continue;
      changes.emplace_back(i, ItemsOf(cells_[i].container));
      Fill(cells_[i].container, cells_[i].start);
    }
    stashed_[slot] = std::move(changes);
  }

  void Restore(int slot) {
    for (const auto& [cell, items] : stashed_[slot]) Fill(cells_[cell].container, items);
  }

  void Keep(int slot) {
    Restore(slot);
    for (auto& [index, items] : std::exchange(stashed_[slot], {})) {
      Cell& cell = cells_[index];
      if (PyDict_CheckExact(cell.container.ptr()))
        modules_.attr("note_pass")(cell.container, cell.start);
      if (index >= saved_cells_) carried_.attr("note_pass")(cell.container, cell.start);
      cell.start = std::move(items);
    }
  }

  void NoteWrite(const at::Tensor& tensor) const {
    const auto is_it = [&](const at::Tensor& each) { return each.is_same(tensor); };
    if (std::ranges::none_of(std::span(tensors_).first(saved_tensors_), is_it)) {
      carried_.attr("note_write")(tensor);
    }
  }

  std::vector<std::string> Forget(const Attributes::Versioned& tensors) const {
    py::list containers;
    for (const Cell& cell : std::span(cells_).subspan(saved_cells_))
      containers.append(cell.container);
    return carried_.attr("forget")(containers, tensors, modules_.attr("layers"))
        .cast<std::vector<std::string>>();
  }

 private:
  struct Cell {
    py::object container;
    Items start;
  };
  using Changes = std::vector<std::pair<size_t, Items>>;

  void Add(py::handle container, int depth) {
    Items items = ItemsOf(container);
    for (const py::object& each : items) Visit(each, depth + 1);
    cells_.push_back({py::reinterpret_borrow<py::object>(container), std::move(items)});
  }

  void Visit(py::handle value, int depth) {
    PyObject* const object = value.ptr();
    if (PyUnicode_Check(object) || PyLong_Check(object) || PyFloat_Check(object) ||
        value.is_none() || depth > kDeepest || !seen_.insert(object).second) {
      return;
    }
    if (PyDict_Check(object) || PyList_Check(object) || PySet_Check(object) ||
        py::type::handle_of(value).is(deque_)) {
      if (PyObject_Size(object) <= kMostItems) Add(value, depth);
    } else if (PyTuple_Check(object)) {
      if (PyTuple_Size(object) > kMostItems) return;
      for (Py_ssize_t i = 0; i < PyTuple_Size(object); ++i)
        Visit(PyTuple_GetItem(object, i), depth + 1);
    } else if (THPVariable_CheckExact(object)) {
      tensors_.push_back(THPVariable_Unpack(object));
    } else if (PyMethod_Check(object)) {
      Visit(PyMethod_Self(object), depth);
    } else if (is_followed_(py::type::handle_of(value)).cast<bool>() &&
               py::hasattr(value, "__dict__")) {
      Visit(value.attr("__dict__"), depth);
    }
  }

  py::object modules_;
  py::object carried_;
  py::object is_followed_;
  py::object deque_;
  std::unordered_set<PyObject*> seen_;
  std::vector<Cell> cells_;
  std::vector<at::Tensor> tensors_;
  // So many of each come first, and are part of the job's state.
  size_t saved_cells_ = 0;
  size_t saved_tensors_ = 0;
  std::map<int, Changes> stashed_;
};

class PythonAttributes final : public Attributes {
 public:
  explicit PythonAttributes(const py::object& modules)
      : containers_(std::make_unique<Containers>(modules)) {}

  ~PythonAttributes() override {
    const py::gil_scoped_acquire gil;
    try {
      if (!at_start_) containers_->Stash(0);
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("putting a module's attributes back");
    }
    containers_.reset();
  }

  void Stash(int slot) override {
    InPython([&] { containers_->Stash(slot); });
  }
  void Restore(int slot) override {
    InPython([&] { containers_->Restore(slot); });
  }
  void Keep(int slot) override {
    InPython([&] { containers_->Keep(slot); });
    at_start_ = true;
  }
  void CollectBuffers() override {
    InPython([&] { containers_->CollectBuffers(); });
  }
  std::vector<at::Tensor> tensors() const override { return containers_->tensors(); }
  void NoteWrite(const at::Tensor& tensor) override {
    InPython([&] { containers_->NoteWrite(tensor); });
  }
  std::vector<std::string> Forget(const Attributes::Versioned& tensors) override {
    return InPython([&] { return containers_->Forget(tensors); });
  }

 private:
  std::unique_ptr<Containers> containers_;
  bool at_start_ = false;
};

}  // namespace

std::unique_ptr<Attributes> WatchPythonAttributes(const py::object& modules) {
  return std::make_unique<PythonAttributes>(modules);
}

}  // namespace ballast
