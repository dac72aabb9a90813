#include "worker/engine/train/stray_layers.h"

#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <set>

#include "worker/interface/errors.h"

namespace ballast {
namespace {

const void* StorageOf(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                  : nullptr;
}

struct Search {
  std::map<const void*, std::string> registered;
  // What the pass itself has made may ask for a gradient, and is no layer.
  std::set<const void*> made;
  std::string last_registered;
  std::string finding;

  void SeeInput(const char* op, const at::Tensor& tensor) {
    const void* storage = StorageOf(tensor);
    if (const auto known = registered.find(storage); known != registered.end()) {
      last_registered = known->second;
    } else if (storage != nullptr && finding.empty() && tensor.requires_grad() &&
               tensor.is_leaf() && at::GradMode::is_enabled() && !made.contains(storage)) {
      finding = c10::str("the layer ",
                         last_registered.empty() ? "that runs first" : "after " + last_registered,
                         " (a parameter of shape ", tensor.sizes(), ", read by ", op, ")");
    }
  }
};

thread_local Search* search = nullptr;

template <typename Values, typename Visitor>
void ForEachTensor(const Values& values, Visitor visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) visit(value.toTensor());
    if (!value.isTensorList()) continue;
    for (const at::Tensor& tensor : value.toTensorVector()) visit(tensor);
  }
}

std::unique_ptr<at::ObserverContext> BeforeOperator(const at::RecordFunction& call) {
  if (search == nullptr) return nullptr;
  ForEachTensor(call.inputs(),
                [&](const at::Tensor& tensor) { search->SeeInput(call.name(), tensor); });
  return nullptr;
}

void AfterOperator(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (search == nullptr) return;
  ForEachTensor(call.outputs(),
                [](const at::Tensor& tensor) { search->made.insert(StorageOf(tensor)); });
}

}  // namespace

void RefuseStrayLayers(const NamedTensors& parameters, const std::function<void()>& forward) {
  Search state;
  for (const auto& [name, tensor] : parameters) state.registered[StorageOf(tensor)] = name;
  state.registered.erase(nullptr);
  search = &state;
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(BeforeOperator, AfterOperator)
                                     .needsInputs(true)
                                     .needsOutputs(true));
  const auto stop = c10::make_scope_exit([handle] {
    at::removeCallback(handle);
    search = nullptr;
  });
  try {
    forward();
  } catch (const std::exception&) {
    if (state.finding.empty()) throw;
  }
  if (state.finding.empty()) return;
  throw PermanentError(state.finding +
                       " is registered nowhere in a tracked module, so it would not be trained or "
                       "saved. Register it there, track it, or turn its requires_grad off");
}

}  // namespace ballast
