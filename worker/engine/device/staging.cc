#include "worker/engine/device/staging.h"

#include <ATen/ATen.h>

#include <cstring>

namespace ballast {
namespace {

using Visitor = void (*)(const at::Tensor& block, const at::Tensor& flat);

// Pairs `flat` with the elements of `tensor` from `first` on, a rectangular block at a time: the
// end of a row, whole rows, then the start of a row.
void ForEachBlock(const at::Tensor& tensor, int64_t first, at::Tensor flat, Visitor visit) {
  if (tensor.is_contiguous() || tensor.dim() == 1) {
    visit(tensor.view(-1).narrow(0, first, flat.numel()), flat);
    return;
  }
  const int64_t row_size = tensor.numel() / tensor.size(0);
  while (flat.numel() > 0) {
    const int64_t row = first / row_size;
    int64_t count = std::min(flat.numel(), row_size - (first % row_size));
    if (count == row_size) {
      const at::Tensor rows = tensor.narrow(0, row, flat.numel() / row_size);
      count = rows.numel();
      visit(rows, flat.narrow(0, 0, count).view(rows.sizes()));
    } else {
      ForEachBlock(tensor.select(0, row), first % row_size, flat.narrow(0, 0, count), visit);
    }
    first += count;
    flat = flat.slice(0, count);
  }
}

void ForEachBlockOfBytes(const at::Tensor& tensor, int64_t start, const at::Tensor& bytes,
                         Visitor visit) {
  if (bytes.numel() == 0) return;
  ForEachBlock(tensor.detach(), start / tensor.element_size(), bytes.view(tensor.scalar_type()),
               visit);
}

}  // namespace

void CopyOut(const at::Tensor& tensor, int64_t start, const at::Tensor& bytes) {
  ForEachBlockOfBytes(tensor, start, bytes,
                      [](const at::Tensor& block, const at::Tensor& flat) { flat.copy_(block); });
}

void CopyIn(const at::Tensor& tensor, int64_t start, const at::Tensor& bytes) {
  ForEachBlockOfBytes(tensor, start, bytes,
                      [](const at::Tensor& block, const at::Tensor& flat) { block.copy_(flat); });
}

void Staging::Read(const at::Tensor& tensor, int64_t start, std::span<char> into) {
  if (tensor.is_cpu()) {
    CopyOut(tensor, start, at::from_blob(into.data(), {std::ssize(into)}, at::kByte));
    return;
  }
  CopyOut(tensor, start, buffer_.narrow(0, 0, std::ssize(into)));
  std::memcpy(into.data(), buffer_.data_ptr(), into.size());
}

void Staging::Write(const at::Tensor& tensor, int64_t start, int64_t size) {
  CopyIn(tensor, start, buffer_.narrow(0, 0, size));
}

}  // namespace ballast
