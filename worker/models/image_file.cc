#include "worker/models/image_file.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <png.h>
#include <turbojpeg.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "worker/task.h"

namespace ballast {
namespace {

constexpr int64_t kMostPixels = 100'000'000;

at::Tensor NewImage(int64_t height, int64_t width, int64_t channels) {
  if (height * width > kMostPixels) throw std::runtime_error("it has over 100 million pixels");
  return at::zeros({height, width, channels}, at::kByte);
}

at::Tensor DecodeJpeg(const std::string& bytes) {
  const std::unique_ptr<void, void (*)(tjhandle)> decoder(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
  const auto check = [&](int result) {
    if (result == 0) return;
    // Data sets are full of files that decode with a harmless warning. One that ends early is not
    // that.
    const std::string message = tj3GetErrorStr(decoder.get());
    if (tj3GetErrorCode(decoder.get()) == TJERR_FATAL ||
        message.find("remature end") != std::string::npos) {
      throw std::runtime_error(message);
    }
  };
  check(tj3DecompressHeader(decoder.get(), data, bytes.size()));
  const int space = tj3Get(decoder.get(), TJPARAM_COLORSPACE);
  const bool inks = space == TJCS_CMYK || space == TJCS_YCCK;
  at::Tensor image = NewImage(tj3Get(decoder.get(), TJPARAM_JPEGHEIGHT),
                              tj3Get(decoder.get(), TJPARAM_JPEGWIDTH), inks ? 4 : 3);
  check(tj3Decompress8(decoder.get(), data, bytes.size(), image.data_ptr<uint8_t>(), 0,
                       inks ? TJPF_CMYK : TJPF_RGB));
  if (!inks) return image;
  // JPEG stores inks inverted, so a colour is its ink's value times black's.
  return (image.narrow(2, 0, 3).to(at::kFloat) * image.narrow(2, 3, 1) / 255).round().to(at::kByte);
}

at::Tensor DecodePng(const std::string& bytes) {
  png_image png{};
  png.version = PNG_IMAGE_VERSION;
  const auto free = c10::make_scope_exit([&png] { png_image_free(&png); });
  if (png_image_begin_read_from_memory(&png, bytes.data(), bytes.size()) == 0) {
    throw std::runtime_error(png.message);
  }
  // Alpha is dropped, not blended, and 16-bit values are taken as they are, as torchvision does.
  png.format = PNG_FORMAT_RGBA;
  png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  const at::Tensor image = NewImage(png.height, png.width, 4);
  if (png_image_finish_read(&png, nullptr, image.data_ptr(), 0, nullptr) == 0) {
    throw std::runtime_error(png.message);
  }
  return image.narrow(2, 0, 3);
}

}  // namespace

at::Tensor ReadImage(const std::filesystem::path& path) {
  const std::string failure = "cannot read the image " + path.string() + ": ";
  const std::ifstream file(path, std::ios::binary);
  // Not permanent: a network file system may be back by the next try.
  if (!file) throw std::runtime_error(failure + std::strerror(errno));
  const std::string bytes = (std::ostringstream() << file.rdbuf()).str();
  try {
    if (bytes.starts_with("\xff\xd8")) return DecodeJpeg(bytes);
    if (bytes.starts_with("\x89PNG")) return DecodePng(bytes);
  } catch (const std::runtime_error& error) {
    throw PermanentError(failure + error.what());
  }
  throw PermanentError(failure + "it is neither JPEG nor PNG");
}

}  // namespace ballast
