#include "worker/models/idx.h"

#include <ATen/ATen.h>
#include <arpa/inet.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <format>

namespace ballast {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kUnsignedBytes = 0x800;
constexpr size_t kReadBytes = 1 << 20;

struct IdxArray {
  std::vector<int64_t> shape;
  std::vector<uint8_t> values;
};

// The file under any of the spellings that it is published with, or an empty path.
fs::path Find(const fs::path& folder, const std::string& stem, int dimensions) {
  std::error_code ignored;
  for (const char* separator : {"-", "."}) {
    for (const char* ending : {"", ".gz"}) {
      fs::path path =
          folder / std::format("{}{}idx{}-ubyte{}", stem, separator, dimensions, ending);
      if (fs::is_regular_file(path, ignored)) return path;
    }
  }
  return {};
}

IdxArray ReadArray(const fs::path& folder, const std::string& stem, int dimensions) {
  const fs::path path = Find(folder, stem, dimensions);
  if (path.empty()) {
    throw PermanentError(
        std::format("{} has no {}-idx{}-ubyte, gzipped or not", folder.string(), stem, dimensions));
  }
  const auto fail = [&](std::string_view problem) {
    return PermanentError(std::format("{} {}", path.string(), problem));
  };
  // zlib reads a file that is not compressed as it is.
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw fail(std::string("cannot be opened: ") + std::strerror(errno));
  gzbuffer(file.get(), kReadBytes);
  const auto read = [&](void* into, size_t size) {
    return std::cmp_equal(gzread(file.get(), into, size), size);
  };

  std::array<uint32_t, 4> header{};
  if (!read(header.data(), sizeof(uint32_t) * (1 + dimensions)) ||
      ntohl(header[0]) != kUnsignedBytes + dimensions) {
    throw fail("is not an IDX file of bytes");
  }
  IdxArray array;
  size_t total = 1;
  for (int i = 1; i <= dimensions; ++i) {
    array.shape.push_back(ntohl(header[i]));
    if (__builtin_mul_overflow(total, array.shape.back(), &total) || total == 0) {
      throw fail("has an empty or impossible shape");
    }
  }
  // It grows with what is really there, whatever the header claims.
  array.values.reserve(std::min<size_t>(total, 1 << 30));
  while (array.values.size() < total) {
    const size_t size = std::min(kReadBytes, total - array.values.size());
    array.values.resize(array.values.size() + size);
    if (!read(&array.values[array.values.size() - size], size))
      throw fail("is cut short or damaged");
  }
  // Reading to the end makes zlib check its checksum.
  if (char extra = 0; gzread(file.get(), &extra, 1) != 0)
    throw fail("is damaged, or longer than its header says");
  return array;
}

class IdxDataset final : public Dataset {
 public:
  IdxDataset(const fs::path& folder, const std::string& split)
      : images_(ReadArray(folder, split + "-images", 3)),
        labels_(ReadArray(folder, split + "-labels", 1)) {
    if (images_.shape[0] != labels_.shape[0]) {
      throw PermanentError(std::format("{} has {} {} images and {} labels", folder.string(),
                                       images_.shape[0], split, labels_.shape[0]));
    }
  }

  int64_t size() const override { return images_.shape[0]; }

  ImageShape shape() const {
    return {1, images_.shape[1], images_.shape[2], std::ranges::max(labels_.values) + 1};
  }

  Batch Load(std::span<const Sample> samples) const override {
    const int64_t count = std::ssize(samples);
    const int64_t area = images_.shape[1] * images_.shape[2];
    Batch batch = {at::empty({count, 1, images_.shape[1], images_.shape[2]}, at::kFloat),
                   at::empty({count}, at::kLong)};
    auto* pixels = batch[0].data_ptr<float>();
    auto* labels = batch[1].data_ptr<int64_t>();
    for (const Sample& sample : samples) {
      const uint8_t* image = &images_.values[sample.index * area];
      pixels = std::transform(image, image + area, pixels,
                              [](uint8_t pixel) { return static_cast<float>(pixel) / 255; });
      *labels++ = labels_.values[sample.index];
    }
    return batch;
  }

 private:
  IdxArray images_;
  IdxArray labels_;
};

}  // namespace

bool HasIdxFiles(const fs::path& folder) {
  return !Find(folder, "train-images", 3).empty() || !Find(folder, "train-labels", 1).empty();
}

ImageData ReadIdx(const fs::path& folder) {
  auto training = std::make_unique<IdxDataset>(folder, "train");
  ImageData data{training->shape(), std::move(training)};
  if (Find(folder, "t10k-images", 3).empty() && Find(folder, "t10k-labels", 1).empty()) return data;
  auto evaluation = std::make_unique<IdxDataset>(folder, "t10k");
  const ImageShape shape = evaluation->shape();
  if (shape.height != data.shape.height || shape.width != data.shape.width) {
    throw PermanentError(folder.string() + " has training and test images of different sizes");
  }
  data.shape.classes = std::max(data.shape.classes, shape.classes);
  data.evaluation = std::move(evaluation);
  return data;
}

}  // namespace ballast
