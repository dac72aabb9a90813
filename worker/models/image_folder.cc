#include "worker/models/image_folder.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "worker/models/image_file.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

struct Crop {
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;
  bool flip = false;
};

Crop CentreCrop(int64_t height, int64_t width) {
  const int64_t side = std::max<int64_t>(1, std::min(height, width) * 224 / 256);
  return {(height - side) / 2, (width - side) / 2, side, side};
}

// From 8% to all of the area, with sides in a ratio of up to 4 to 3.
Crop RandomCrop(int64_t height, int64_t width, uint64_t seed) {
  // The standard fixes this engine's output, but not that of its distributions.
  std::mt19937_64 random(seed);
  const auto uniform = [&] { return std::ldexp(static_cast<double>(random() >> 11), -53); };
  const bool flip = uniform() < 0.5;
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = static_cast<double>(height * width) * std::lerp(0.08, 1.0, uniform());
    const double ratio = std::pow(4.0 / 3, (2 * uniform()) - 1);
    const int64_t h = std::llround(std::sqrt(area / ratio));
    const int64_t w = std::llround(std::sqrt(area * ratio));
    if (h < 1 || w < 1 || h > height || w > width) continue;
    return {static_cast<int64_t>(random() % (height - h + 1)),
            static_cast<int64_t>(random() % (width - w + 1)), h, w, flip};
  }
  return CentreCrop(height, width);
}

bool IsHidden(const fs::path& path) { return path.filename().string().starts_with('.'); }

// Any picture counts, so that one in a format that cannot be read is named and not left out.
bool IsImage(const fs::path& path) {
  static const std::set<std::string> kEndings = {".jpg", ".jpeg", ".png",  ".bmp", ".gif",
                                                 ".tif", ".tiff", ".webp", ".ppm", ".pgm"};
  std::string ending = path.extension();
  for (char& letter : ending)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return kEndings.contains(ending) && !IsHidden(path);
}

std::vector<std::string> ClassesIn(const fs::path& folder) {
  std::vector<std::string> classes;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.is_directory() && !IsHidden(entry)) classes.push_back(entry.path().filename());
  }
  std::ranges::sort(classes);
  return classes;
}

class ImageFolder final : public Dataset {
 public:
  ImageFolder(const fs::path& folder, const std::vector<std::string>& classes, int64_t size,
              bool augment)
      : size_(size), augment_(augment) {
    for (const std::string& name : ClassesIn(folder)) {
      const auto known = std::ranges::lower_bound(classes, name);
      if (known == classes.end() || *known != name) {
        throw PermanentError((folder / name).string() + " is not a class of the training set");
      }
      for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder / name)) {
        if (IsImage(entry) && !entry.is_directory())
          files_.emplace_back(entry.path(), known - classes.begin());
      }
    }
    if (files_.empty()) {
      throw PermanentError(folder.string() + " has neither IDX files nor class folders of images");
    }
    // Each file system lists in an order of its own.
    std::ranges::sort(files_);
  }

  int64_t size() const override { return std::ssize(files_); }

  Batch Load(std::span<const Sample> samples) const override {
    std::vector<at::Tensor> images;
    std::vector<int64_t> labels;
    for (const Sample& sample : samples) {
      images.push_back(Transform(ReadImage(files_[sample.index].first), sample.seed));
      labels.push_back(files_[sample.index].second);
    }
    const at::Tensor mean = at::tensor({0.485F, 0.456F, 0.406F}).view({3, 1, 1});
    const at::Tensor deviation = at::tensor({0.229F, 0.224F, 0.225F}).view({3, 1, 1});
    return {at::cat(images).div_(255).sub_(mean).div_(deviation), at::tensor(labels)};
  }

 private:
  at::Tensor Transform(const at::Tensor& image, uint64_t seed) const {
    const Crop crop = augment_ ? RandomCrop(image.size(0), image.size(1), seed)
                               : CentreCrop(image.size(0), image.size(1));
    const at::Tensor pixels =
        image.narrow(0, crop.top, crop.height).narrow(1, crop.left, crop.width);
    const at::Tensor resized =
        at::_upsample_bilinear2d_aa(pixels.to(at::kFloat).unsqueeze(0).permute({0, 3, 1, 2}),
                                    {size_, size_}, /*align_corners=*/false);
    return crop.flip ? resized.flip(3) : resized;
  }

  // Each file's path and label.
  std::vector<std::pair<std::string, int64_t>> files_;
  int64_t size_;
  bool augment_;
};

}  // namespace

ImageData ReadImageFolder(const fs::path& root, int64_t size) {
  const bool split = fs::is_directory(root / "train");
  const fs::path training = split ? root / "train" : root;
  const std::vector<std::string> classes = ClassesIn(training);
  ImageData data{{3, size, size, std::ssize(classes)},
                 std::make_unique<ImageFolder>(training, classes, size, /*augment=*/true)};
  for (const char* name : {"val", "test"}) {
    if (!split || data.evaluation || !fs::is_directory(root / name)) continue;
    data.evaluation = std::make_unique<ImageFolder>(root / name, classes, size, /*augment=*/false);
  }
  return data;
}

}  // namespace ballast
