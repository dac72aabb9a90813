#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <unistd.h>
#include <zip.h>

#include <deque>

#include "checkpoint/export.h"
#include "checkpoint/manifest.h"
#include "checkpoint/pickle_writer.h"
#include "checkpoint/torch_state.h"
#include "common/files.h"
#include "common/status.h"

namespace ballast {
namespace {

// Hands libzip one tensor, a verified chunk at a time.
struct TensorSource {
  const CheckpointReader& checkpoint;
  const v1::TensorEntry& tensor;
  absl::Status& error;
  int next_chunk = 0;
  std::string buffer;
  size_t given = 0;

  zip_int64_t Read(char* into, size_t size) {
    if (given == buffer.size() && next_chunk < tensor.chunks_size()) {
      const v1::Chunk& chunk = tensor.chunks(next_chunk++);
      buffer.resize(chunk.size());
      given = 0;
      error.Update(checkpoint.ReadChunk(tensor, chunk, buffer));
    }
    const size_t count = buffer.copy(into, size, given);
    given += count;
    return error.ok() ? static_cast<zip_int64_t>(count) : -1;
  }

  static zip_int64_t Serve(void* self, void* data, zip_uint64_t size, zip_source_cmd_t command) {
    TensorSource& source = *static_cast<TensorSource*>(self);
    const zip_error_t problem{.zip_err = ZIP_ER_READ};
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_READABLE;
      case ZIP_SOURCE_STAT:
        static_cast<zip_stat_t*>(data)->size = *ByteSize(InfoOf(source.tensor));
        static_cast<zip_stat_t*>(data)->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      case ZIP_SOURCE_READ:
        return source.Read(static_cast<char*>(data), size);
      case ZIP_SOURCE_CLOSE:
        std::string().swap(source.buffer);
        return 0;
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&problem, data, size);
      default:
        return 0;
    }
  }
};

// libzip writes beside the file and renames, so it appears whole or not at all.
absl::Status WriteArchive(const CheckpointReader& checkpoint, std::string_view pickle,
                          const std::vector<const v1::TensorEntry*>& tensors,
                          const std::filesystem::path& out) {
  absl::Status error;
  std::deque<TensorSource> sources;
  zip_t* const archive = zip_open(out.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
  if (archive == nullptr) return FileError("write", out);
  bool added = true;
  const auto add = [&](const std::string& name, zip_source_t* source) {
    const zip_int64_t index = zip_file_add(archive, ("archive/" + name).c_str(), source, 0);
    added = added && index >= 0 && zip_set_file_compression(archive, index, ZIP_CM_STORE, 0) == 0;
  };
  for (const auto& [name, text] : std::map<std::string, std::string_view>{
           {"data.pkl", pickle}, {"byteorder", "little"}, {"version", "3\n"}}) {
    add(name, zip_source_buffer(archive, text.data(), text.size(), 0));
  }
  for (const v1::TensorEntry* tensor : tensors) {
    const std::string name = absl::StrCat("data/", sources.size());
    add(name, zip_source_function(archive, TensorSource::Serve,
                                  &sources.emplace_back(checkpoint, *tensor, error)));
  }
  if (!added || zip_close(archive) != 0) {
    error.Update(absl::UnknownError(
        absl::StrCat("cannot write ", out.string(), ": ", zip_strerror(archive))));
    zip_discard(archive);
    return error;
  }
  ASSIGN_OR_RETURN(const Descriptor file, OpenFile(out, O_RDONLY));
  return fsync(file.get()) == 0 ? SyncFolder(out.parent_path()) : FileError("sync", out);
}

}  // namespace

absl::StatusOr<int> ExportTorch(const CheckpointReader& checkpoint, std::string_view prefix,
                                bool with_optimizer, const std::filesystem::path& out) {
  std::vector<const v1::TensorEntry*> tensors;
  std::string pickle;
  try {
    const v1::Manifest& manifest = checkpoint.manifest();
    pickle = Pickle(with_optimizer ? TrainingState(manifest, prefix) : StateDict(manifest, prefix),
                    [&](const std::string& name) -> PickledTensor {
                      const v1::TensorEntry* tensor = tensors.emplace_back(checkpoint.Find(name));
                      if (tensor == nullptr) throw std::invalid_argument("it lacks " + name);
                      return {InfoOf(*tensor), absl::StrCat(tensors.size() - 1)};
                    });
  } catch (const std::exception& problem) {
    return absl::FailedPreconditionError(absl::StrCat("cannot export ",
                                                      with_optimizer ? "the optimizer of " : "",
                                                      checkpoint.uri(), ": ", problem.what()));
  }
  if (tensors.empty()) {
    return absl::NotFoundError(
        absl::StrCat("checkpoint ", checkpoint.uri(), " has no tensors under ", prefix));
  }
  RETURN_IF_ERROR(WriteArchive(checkpoint, pickle, tensors, out));
  return static_cast<int>(tensors.size());
}

}  // namespace ballast
