#include "tests/support/sim_device.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <c10/util/env.h>
#include <torch/library.h>

#include "common/worker_env.h"
#include "tests/support/sim_batch_norm.h"
#include "tests/support/sim_memory.h"
#include "worker/engine/device/gloo.h"

namespace ballast {
namespace {

at::Tensor EmptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                        std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kSim),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor Empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  const at::Tensor shape = at::detail::empty_meta(sizes, at::kByte, format);
  return EmptyStrided(sizes, shape.strides(), dtype, layout, device, pinned);
}

std::function<void(SimEvent)> observer = [](SimEvent /*event*/) {};

at::Tensor CopyFrom(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  observer(!non_blocking && (from.is_cpu() || to.is_cpu()) ? SimEvent::kWait : SimEvent::kLaunch);
  HostAlias(to).copy_(HostAlias(from));
  return to;
}

// Runs an operator's CPU kernel over the same memory, and moves what that allocates to the device.
class HostCall {
 public:
  explicit HostCall(const c10::OperatorHandle& op) : op_(op) {}

  void Run(torch::jit::Stack& stack) {
    const c10::FunctionSchema& schema = op_.schema();
    const auto arguments = torch::jit::last(stack, schema.arguments().size()).vec();
    torch::jit::Stack call;
    for (const c10::IValue& argument : arguments) call.push_back(ToHost(argument));
    const torch::jit::Stack host_arguments = call;
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &call);
    torch::jit::drop(stack, arguments.size());

    for (size_t i = 0; i < call.size(); ++i) {
      const c10::AliasInfo* alias = schema.returns()[i].alias_info();
      if (alias == nullptr) {
        stack.push_back(call[i].isTensor() ? c10::IValue(ToDevice(call[i].toTensor())) : call[i]);
        continue;
      }
      TORCH_CHECK(alias->isWrite(), "the simulated device lacks the view ", schema.name());
      size_t source = 0;
      while (!schema.arguments().at(source).alias_info() ||
             *schema.arguments()[source].alias_info() != *alias) {
        ++source;
      }
      // An empty `out` is resized by the kernel.
      const at::Tensor& out = arguments[source].toTensor();
      const at::Tensor& written = host_arguments[source].toTensor();
      if (out.sizes() != written.sizes()) TakeOver(out, ToDevice(written));
      stack.emplace_back(out);
    }
  }

 private:
  static void TakeOver(const at::Tensor& out, const at::Tensor& value) {
    out.unsafeGetTensorImpl()->set_storage_keep_dtype(value.storage());
    out.unsafeGetTensorImpl()->set_sizes_and_strides(value.sizes(), value.strides(), 0);
  }

  at::Tensor Alias(const at::Tensor& tensor) {
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return tensor;
    if (!device_) device_ = tensor.device();
    TORCH_CHECK(tensor.device() == *device_, "Expected all tensors to be on the same device, but ",
                op_.schema().name(), " got ", *device_, " and ", tensor.device());
    return HostAlias(tensor);
  }

  c10::IValue ToHost(const c10::IValue& value) {
    if (value.isTensor()) return Alias(value.toTensor());
    if (value.isOptionalTensorList()) {
      c10::List<std::optional<at::Tensor>> indices;
      for (const std::optional<at::Tensor>& index : value.toOptionalTensorVector()) {
        indices.push_back(index ? std::optional(HostAlias(*index)) : std::nullopt);
      }
      return indices;
    }
    if (!value.isTensorList()) return value;
    std::vector<at::Tensor> tensors = value.toTensorVector();
    for (at::Tensor& tensor : tensors) tensor = Alias(tensor);
    return tensors;
  }

  at::Tensor ToDevice(const at::Tensor& tensor) const {
    if (!tensor.defined()) return tensor;
    at::Tensor moved =
        EmptyStrided(tensor.sizes(), tensor.strides(), tensor.scalar_type(), {}, device_, {});
    HostAlias(moved).copy_(tensor);
    return moved;
  }

  const c10::OperatorHandle& op_;
  std::optional<at::Device> device_;
};

void Fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  observer(SimEvent::kLaunch);
  // Their results, or their sizes, go to the host.
  for (const char* name : {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"}) {
    if (op.schema().name() == name) observer(SimEvent::kWait);
  }
  HostCall(op).Run(*stack);
}

void InstallKernels() {
  static torch::Library any(torch::Library::IMPL, "_", c10::DispatchKey::PrivateUse1, __FILE__,
                            __LINE__);
  static torch::Library aten(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__,
                             __LINE__);
  any.fallback(torch::CppFunction::makeFromBoxedFunction<Fallback>());
  // Autocast can be on, and casts nothing.
  static torch::Library autocast(torch::Library::IMPL, "_", c10::DispatchKey::AutocastPrivateUse1,
                                 __FILE__, __LINE__);
  autocast.fallback(torch::CppFunction::makeFallthrough());
  // Their generic kernels would look for a back end's own.
  for (const char* name : {"convolution", "convolution_backward"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<Fallback>());
  }
  aten.impl("empty.memory_format", TORCH_FN(Empty));
  aten.impl("empty_strided", TORCH_FN(EmptyStrided));
  aten.impl("_copy_from", TORCH_FN(CopyFrom));
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  aten.impl("_has_compatible_shallow_copy_type",
            [](const at::Tensor&, const at::Tensor&) { return true; });
}

class SimGroup final : public GlooGroup {
 public:
  using GlooGroup::GlooGroup;

 private:
  at::Tensor Wire(const at::Tensor& tensor) const override {
    TORCH_CHECK(tensor.device() == device(), "a collective got a tensor on ", tensor.device());
    return HostAlias(tensor);
  }
};

class SimDevice final : public Device {
 public:
  explicit SimDevice(const SimOptions& options)
      : index_(static_cast<c10::DeviceIndex>(options.index)), capacity_(options.capacity) {}

  at::Device id() const override { return {kSim, index_}; }
  std::string Kind() const override { return "a simulated GPU"; }
  MemoryUse Memory() const override { return SimMemoryUse(index_); }
  int64_t Capacity() const override { return capacity_; }

  std::unique_ptr<Group> Connect(const GroupOptions& options) const override {
    if (options.size == 1) return std::make_unique<Group>(options, id());
    return std::make_unique<SimGroup>(options, id());
  }

 private:
  c10::DeviceIndex index_;
  int64_t capacity_;
};

}  // namespace

std::unique_ptr<Device> OpenSimulatedGpu(const SimOptions& options) {
  static std::once_flag installed;
  std::call_once(installed, [&] {
    InstallSimMemory(options);
    InstallKernels();
    InstallFusedBatchNorm();
  });
  return std::make_unique<SimDevice>(options);
}

void ObserveSimulatedGpu(std::function<void(SimEvent)> on_event) { observer = std::move(on_event); }

std::unique_ptr<Device> OpenAssignedSimulatedGpu() {
  const auto variable = [](const char* name) { return c10::utils::get_env(name).value_or(""); };
  return OpenSimulatedGpu(
      {.index = std::stoi(variable("CUDA_VISIBLE_DEVICES").substr(std::strlen("GPU-fake-"))),
       .capacity = std::stoll(variable("SIM_CAPACITY")),
       .ledger = variable("SIM_LEDGER"),
       // A worker with no cluster has no id.
       .account = std::stoi("0" + variable(kWorkerVariable))});
}

}  // namespace ballast
