#include "checkpoint/import/dcp_chunks.h"

#include <cstring>

#include "checkpoint/import/torch_tensor.h"
#include "common/status.h"

namespace ballast::dcp {
namespace {

// Opening a zip archive takes a dozen small reads, and on S3 each is a request.
constexpr int64_t kMostBytesReadAtOnce = 1 << 20;

// Converts between the row-major indices of a chunk's elements and those of its tensor's. Both
// rise together, so a range of the tensor holds one range of the chunk.
class Box {
 public:
  Box(const Chunk& chunk, const std::vector<int64_t>& shape) : chunk_(chunk), shape_(shape) {}

  // How many of the chunk's elements come before the tensor's `index`.
  int64_t CountBefore(int64_t index) const {
    int64_t stride = Volume(shape_);
    int64_t inner = Volume(chunk_.sizes);
    if (index >= stride) return inner;
    int64_t count = 0;
    for (size_t i = 0; i < shape_.size(); ++i) {
      stride /= shape_[i];
      inner /= chunk_.sizes[i];
      const int64_t at = (index / stride % shape_[i]) - chunk_.offsets[i];
      count += std::clamp<int64_t>(at, 0, chunk_.sizes[i]) * inner;
      if (at < 0 || at >= chunk_.sizes[i]) break;
    }
    return count;
  }

  int64_t IndexInTensor(int64_t index) const {
    int64_t place = 0;
    int64_t stride = 1;
    for (auto i = std::ssize(shape_) - 1; i >= 0; --i) {
      place += (chunk_.offsets[i] + (index % chunk_.sizes[i])) * stride;
      index /= chunk_.sizes[i];
      stride *= shape_[i];
    }
    return place;
  }

  // How many elements in a row are neighbours in the tensor too.
  int64_t Run() const {
    int64_t run = 1;
    for (auto i = std::ssize(shape_) - 1; i >= 0; --i) {
      run *= chunk_.sizes[i];
      if (chunk_.sizes[i] != shape_[i]) break;
    }
    return run;
  }

 private:
  const Chunk& chunk_;
  const std::vector<int64_t>& shape_;
};

absl::StatusOr<Blob> OpenDataFile(const OpenFile& open, const std::string& name) {
  absl::StatusOr<Blob> blob = open(name);
  if (!absl::IsNotFound(blob.status())) return blob;
  return absl::NotFoundError(name +
                             " is missing. Each rank writes its own file: gather them from every "
                             "node into one folder");
}

}  // namespace

absl::StatusOr<ChunkReader> ChunkReader::Open(const std::vector<Leaf>& leaves,
                                              const OpenFile& open) {
  ChunkReader reader;
  std::map<std::string_view, int64_t> claimed;
  for (const Leaf& leaf : leaves) {
    for (const Chunk& chunk : leaf.chunks) {
      if (!reader.files_.contains(chunk.file)) {
        ASSIGN_OR_RETURN(reader.files_[chunk.file], OpenDataFile(open, chunk.file));
      }
      const int64_t size = reader.files_[chunk.file].size;
      if (chunk.length > size - chunk.file_offset) {
        return absl::DataLossError(absl::StrCat(
            chunk.file, " is cut short: it has ", size, " bytes, and ", leaf.info.name, " takes ",
            chunk.length, " from ", chunk.file_offset, ". An unfinished copy?"));
      }
      claimed[chunk.file] += chunk.length;
      if (claimed[chunk.file] > size) {
        return absl::DataLossError("its chunks share bytes of " + chunk.file);
      }
    }
  }
  return reader;
}

absl::StatusOr<std::shared_ptr<TorchFile>> ChunkReader::OpenChunk(const Chunk& chunk) const {
  Blob blob{chunk.length,
            [read = files_.at(chunk.file).read, base = chunk.file_offset](
                int64_t start, std::span<char> into) { return read(base + start, into); }};
  const auto head =
      std::make_shared<std::string>(chunk.length <= kMostBytesReadAtOnce ? chunk.length : 32, '\0');
  RETURN_IF_ERROR(blob.read(0, *head));
  if (!TorchFile::Recognises(*head)) {
    return absl::DataLossError(absl::StrCat("it has no torch.save data at byte ", chunk.file_offset,
                                            ". Is it from another save than .metadata?"));
  }
  if (std::ssize(*head) == chunk.length) {
    blob.read = [head](int64_t start, std::span<char> into) {
      head->copy(into.data(), into.size(), start);
      return absl::OkStatus();
    };
  }
  return TorchFile::Open(blob);
}

absl::Status ChunkReader::ReadChunk(const Leaf& tensor, const Chunk& chunk, int64_t start,
                                    std::span<char> into) {
  if (!held_.contains(&chunk)) {
    ASSIGN_OR_RETURN(const std::shared_ptr<TorchFile> file, OpenChunk(chunk));
    ASSIGN_OR_RETURN(StoredTensor stored, OpenTensor(file, file->root(), "its chunk"));
    const TensorInfo expected{stored.info.name, tensor.info.dtype, chunk.sizes};
    if (stored.info != expected) {
      return absl::DataLossError(absl::StrCat("its chunk is ", stored.info.Type(),
                                              " where .metadata says ", expected.Type()));
    }
    held_[&chunk] = std::move(stored);
  }
  return held_[&chunk].read(start, into);
}

absl::Status ChunkReader::Read(const Leaf& tensor, int64_t start, std::span<char> into) {
  if (std::exchange(current_, &tensor) != &tensor) held_.clear();
  const int64_t width = ElementSize(tensor.info.dtype);
  for (const Chunk& chunk : tensor.chunks) {
    const Box box(chunk, tensor.info.shape);
    const int64_t first = box.CountBefore(start / width);
    const int64_t end = box.CountBefore((start + std::ssize(into)) / width);
    if (first == end) continue;
    scratch_.resize((end - first) * width);
    RETURN_IF_ERROR(Annotate(ReadChunk(tensor, chunk, first * width, scratch_), chunk.file));
    const int64_t run = box.Run();
    for (int64_t index = first; index < end;) {
      const int64_t count = std::min(run - (index % run), end - index);
      std::memcpy(into.data() + ((box.IndexInTensor(index) * width) - start),
                  scratch_.data() + ((index - first) * width), count * width);
      index += count;
    }
    if (end == Volume(chunk.sizes)) held_.erase(&chunk);
  }
  return absl::OkStatus();
}

}  // namespace ballast::dcp
