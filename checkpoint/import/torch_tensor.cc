#include "checkpoint/import/torch_tensor.h"

#include <cstring>

#include "checkpoint/torch_types.h"
#include "common/status.h"

namespace ballast {
namespace {

using pickle::Value;

// An expanded tensor takes no room in its file. This is how far one may outgrow it.
constexpr int64_t kMostExpansion = 1 << 30;

// In elements.
struct View {
  std::string key;
  int64_t offset = 0;
  std::vector<int64_t> strides;
  bool shared = false;
};

// Looks through a Parameter or a subclass for the call that makes the plain tensor.
Value Unwrapped(const Value& value) {
  const Value* inner = &value;
  if (inner->Callee().starts_with("torch._utils._rebuild_parameter") &&
      inner->Argument(0) != nullptr) {
    inner = inner->Argument(0);
  }
  // Before 0.4 a Parameter was made empty, and given its tensor as the first part of its state.
  if (inner->Callee() == "torch.nn.parameter.Parameter") {
    if (inner->Argument(0) != nullptr) {
      inner = inner->Argument(0);
    } else if (inner->state != nullptr && !inner->state->items.empty()) {
      inner = inner->state->items[0];
    }
  }
  if (inner->Callee().starts_with("torch._tensor._rebuild_from_type")) {
    return {.callee = inner->Argument(0), .arguments = inner->Argument(2)};
  }
  return {.callee = inner->callee, .arguments = inner->arguments};
}

bool Fits(const TensorInfo& info, const View& view, int64_t storage_bytes) {
  if (view.offset < 0 || view.strides.size() != info.shape.size()) return false;
  if (std::ranges::count(info.shape, 0) > 0) return true;
  int64_t last = view.offset;
  for (size_t i = 0; i < info.shape.size(); ++i) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(info.shape[i] - 1, view.strides[i], &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
  }
  return last < storage_bytes / ElementSize(info.dtype);
}

void Gather(std::string_view storage, const TensorInfo& info, const View& view, int64_t start,
            std::span<char> into) {
  const int64_t width = ElementSize(info.dtype);
  // The last dimensions, as far as they lie in order, are copied in one piece.
  int64_t run = 1;
  auto outer = std::ssize(info.shape);
  while (outer > 0 && (view.strides[outer - 1] == run || info.shape[outer - 1] == 1)) {
    run *= info.shape[--outer];
  }
  for (int64_t element = start / width; !into.empty();) {
    int64_t place = view.offset + (element % run);
    int64_t rest = element / run;
    for (int64_t i = outer - 1; i >= 0; --i) {
      place += rest % info.shape[i] * view.strides[i];
      rest /= info.shape[i];
    }
    const int64_t count = std::min(run - (element % run), std::ssize(into) / width);
    std::memcpy(into.data(), storage.data() + (place * width), count * width);
    into = into.subspan(count * width);
    element += count;
  }
}

absl::StatusOr<View> Describe(const TorchFile& file, const Value& call, TensorInfo& info) {
  if (!call.Callee().starts_with("torch._utils._rebuild_tensor") || call.Argument(3) == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat("is not a dense tensor (", call.Callee(),
                                                   "). Load it in PyTorch and save a dense one"));
  }
  ASSIGN_OR_RETURN(const StorageId id, ParseStorageId(*call.Argument(0)));
  info.dtype = id.dtype;
  const bool has_dtype = call.Callee().ends_with("_v3") && call.Argument(6) != nullptr;
  if (has_dtype) info.dtype = DtypeOf(*call.Argument(6));
  if (const Value* bits = call.Argument(has_dtype ? 7 : 6);
      bits != nullptr && !bits->entries.empty()) {
    return absl::InvalidArgumentError("is a lazily negated or conjugated view");
  }
  View view{.key = id.key};
  ASSIGN_OR_RETURN(info.shape, Naturals(*call.Argument(2)));
  ASSIGN_OR_RETURN(view.strides, Naturals(*call.Argument(3)));
  ASSIGN_OR_RETURN(const int64_t bytes, ByteSize(info));
  ASSIGN_OR_RETURN(const int64_t storage_bytes, file.StorageSize(id.key));
  if (__builtin_add_overflow(id.view_offset, call.Argument(1)->integer, &view.offset) ||
      !Fits(info, view, storage_bytes) || bytes - storage_bytes > kMostExpansion) {
    return absl::DataLossError("reaches outside its storage");
  }
  view.shared = bytes < storage_bytes;
  return view;
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> Naturals(const Value& list) {
  if (list.items.size() > kMaxDimensions)
    return absl::InvalidArgumentError("has too many dimensions");
  std::vector<int64_t> numbers;
  for (const Value* item : list.items) {
    if (item->kind != Value::Kind::kInteger || item->integer < 0) {
      return absl::DataLossError("has a bad shape");
    }
    numbers.push_back(item->integer);
  }
  return numbers;
}

std::string DtypeOf(const Value& global) {
  for (const TorchType& each : kTorchTypes) {
    if (global.text == absl::StrCat("torch.", each.name)) return std::string(each.dtype);
  }
  return global.text.substr(0, 100);
}

bool IsTensor(const Value& value) {
  const std::string_view callee = value.Callee();
  return callee.starts_with("torch._utils._rebuild_") ||
         callee.starts_with("torch._tensor._rebuild_") ||
         callee == "torch.nn.parameter.Parameter" || callee == kChunkedTensorClass;
}

absl::StatusOr<StoredTensor> OpenTensor(const std::shared_ptr<TorchFile>& file, const Value& value,
                                        std::string name) {
  TensorInfo info{std::move(name)};
  const absl::StatusOr<View> view = Describe(*file, Unwrapped(value), info);
  RETURN_IF_ERROR(Annotate(view.status(), info.name));
  return StoredTensor{
      info, [file, info, view = *view](int64_t start, std::span<char> into) -> absl::Status {
        ASSIGN_OR_RETURN(const std::string_view storage, file->Storage(view.key, view.shared));
        Gather(storage, info, view, start, into);
        return absl::OkStatus();
      }};
}

SavedObject ObjectOf(const std::shared_ptr<TorchFile>& file) {
  return {&file->root(), [file](const Value& value, std::string name) {
            return OpenTensor(file, value, std::move(name));
          }};
}

}  // namespace ballast
