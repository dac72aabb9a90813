#include "worker/models/image_folder.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <mutex>
#include <random>

#include "worker/models/image_file.h"
#include "worker/models/image_listing.h"

namespace ballast {
namespace {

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

class ImageFolder final : public Dataset {
 public:
  ImageFolder(std::vector<LabelledFile> files, int64_t size, bool augment, Warn warn)
      : files_(std::move(files)), size_(size), augment_(augment), warn_(std::move(warn)) {}

  int64_t size() const override { return std::ssize(files_); }

  Batch Load(std::span<const Sample> samples) const override {
    std::vector<at::Tensor> images;
    std::vector<int64_t> labels;
    for (const Sample& sample : samples) {
      const auto& [path, label] = files_[sample.index];
      const Image image = ReadImage(path);
      if (image.clipped) {
        std::call_once(warned_, warn_,
                       path +
                           " is 16-bit grey. Its values above 255 become white, as in "
                           "torchvision's ImageFolder. Convert such images to 8 bits");
      }
      images.push_back(Transform(image.pixels, sample.seed));
      labels.push_back(label);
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

  std::vector<LabelledFile> files_;
  int64_t size_;
  bool augment_;
  Warn warn_;
  mutable std::once_flag warned_;
};

}  // namespace

ImageData ReadImageFolder(const std::filesystem::path& root, int64_t size, const Warn& warn) {
  ImageListing listing = ListImages(root);
  std::cout << listing.summary + "\n";
  if (!listing.left_out.empty()) warn(listing.summary + ". Left out: " + listing.left_out);
  ImageData data{
      {3, size, size, std::ssize(listing.classes)},
      std::make_unique<ImageFolder>(std::move(listing.training), size, /*augment=*/true, warn)};
  if (!listing.evaluation.empty()) {
    data.evaluation =
        std::make_unique<ImageFolder>(std::move(listing.evaluation), size, /*augment=*/false, warn);
  }
  return data;
}

}  // namespace ballast
