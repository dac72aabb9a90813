#include "worker/engine/state/tensor_infos.h"

#include <ATen/ATen.h>

#include <map>

#include "worker/interface/errors.h"

namespace ballast {
namespace {

// As in checkpoint/torch_types.h.
const std::map<at::ScalarType, std::string>& DtypeNames() {
  static const std::map<at::ScalarType, std::string> kNames = {
      {at::kBool, "BOOL"},
      {at::kByte, "U8"},
      {at::kChar, "I8"},
      {at::kUInt16, "U16"},
      {at::kShort, "I16"},
      {at::kUInt32, "U32"},
      {at::kInt, "I32"},
      {at::kUInt64, "U64"},
      {at::kLong, "I64"},
      {at::kHalf, "F16"},
      {at::kBFloat16, "BF16"},
      {at::kFloat, "F32"},
      {at::kDouble, "F64"},
      {at::kComplexHalf, "C32"},
      {at::kComplexFloat, "C64"},
      {at::kComplexDouble, "C128"},
      {at::kFloat8_e5m2, "F8_E5M2"},
      {at::kFloat8_e4m3fn, "F8_E4M3"},
      {at::kFloat8_e8m0fnu, "F8_E8M0"},
      {at::kFloat8_e5m2fnuz, "F8_E5M2FNUZ"},
      {at::kFloat8_e4m3fnuz, "F8_E4M3FNUZ"},
      {at::kFloat4_e2m1fn_x2, "F4_X2"},
      {at::kBits1x8, "BITS1X8"},
      {at::kBits2x4, "BITS2X4"},
      {at::kBits4x2, "BITS4X2"},
      {at::kBits8, "BITS8"},
      {at::kBits16, "BITS16"},
  };
  return kNames;
}

}  // namespace

std::vector<TensorInfo> InfosOf(const NamedTensors& tensors) {
  std::vector<TensorInfo> infos;
  for (const auto& [name, tensor] : tensors) {
    const auto dtype = DtypeNames().find(tensor.scalar_type());
    if (dtype == DtypeNames().end()) {
      throw PermanentError(
          c10::str(name, " is ", tensor.scalar_type(), ", which a checkpoint cannot hold"));
    }
    infos.push_back({name, dtype->second, tensor.sizes().vec()});
  }
  return infos;
}

at::ScalarType ScalarTypeOf(const TensorInfo& info) {
  for (const auto& [type, name] : DtypeNames()) {
    if (name == info.dtype) return type;
  }
  throw PermanentError(info.name + " has the unknown dtype " + info.dtype);
}

NamedTensors StandInsFor(const std::vector<TensorInfo>& infos) {
  NamedTensors tensors;
  for (const TensorInfo& each : infos) {
    tensors.push_back(
        {each.name, at::empty(each.shape, at::TensorOptions(at::kMeta).dtype(ScalarTypeOf(each)))});
  }
  return tensors;
}

}  // namespace ballast
