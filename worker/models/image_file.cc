#include "worker/models/image_file.h"

#include <ATen/ATen.h>
#include <png.h>
#include <turbojpeg.h>

#include <csetjmp>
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

// libpng's simplified interface will not do, because it always corrects for gamma.
class PngDecoder {
 public:
  explicit PngDecoder(std::string_view bytes) : rest_(bytes) {}
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Image Decode() {
    if (info_ == nullptr) throw std::bad_alloc();
    Call([&] {
      png_set_read_fn(png_, this, Read);
      png_read_info(png_, info_);
    });
    // Pillow keeps the high byte of 16 bits, but clips plain grey. It drops alpha without blending.
    const bool wide_grey = png_get_bit_depth(png_, info_) == 16 &&
                           png_get_color_type(png_, info_) == PNG_COLOR_TYPE_GRAY;
    const at::Tensor image = NewImage(png_get_image_height(png_, info_),
                                      png_get_image_width(png_, info_), wide_grey ? 2 : 3);
    std::vector<png_bytep> rows(image.size(0));
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      rows[row] = image.data_ptr<uint8_t>() + (row * image.stride(0));
    }
    Call([&] {
      if (!wide_grey) {
        png_set_expand(png_);
        png_set_strip_16(png_);
        png_set_strip_alpha(png_);
        png_set_gray_to_rgb(png_);
      }
      png_read_image(png_, rows.data());
    });
    if (!wide_grey) return {image};
    const at::Tensor over = image.narrow(2, 0, 1) > 0;
    return {image.narrow(2, 1, 1).masked_fill(over, 255).repeat({1, 1, 3}),
            over.any().item<bool>()};
  }

 private:
  // libpng leaves by longjmp on an error, so `calls` may own nothing that has a destructor.
  template <typename Calls>
  void Call(const Calls& calls) {
    // NOLINTNEXTLINE(modernize-avoid-setjmp-longjmp)
    if (setjmp(png_jmpbuf(png_)) != 0) throw std::runtime_error(error_);
    calls();
  }

  static void Read(png_structp png, png_bytep into, size_t size) {
    std::string_view& rest = static_cast<PngDecoder*>(png_get_io_ptr(png))->rest_;
    if (size > rest.size()) png_error(png, "it ends too soon");
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(into), size));
  }

  static void Fail(png_structp png, png_const_charp message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->error_ = message;
    png_longjmp(png, 1);
  }

  std::string_view rest_;
  std::string error_;
  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, Fail,
                                            [](png_structp, png_const_charp) {});
  png_infop info_ = png_create_info_struct(png_);
};

}  // namespace

Image ReadImage(const std::filesystem::path& path) {
  const std::string failure = "cannot read the image " + path.string() + ": ";
  const std::ifstream file(path, std::ios::binary);
  // Not permanent: a network file system may be back by the next try.
  if (!file) throw std::runtime_error(failure + std::strerror(errno));
  const std::string bytes = (std::ostringstream() << file.rdbuf()).str();
  try {
    if (bytes.starts_with("\xff\xd8")) return {DecodeJpeg(bytes)};
    if (bytes.starts_with("\x89PNG")) return PngDecoder(bytes).Decode();
  } catch (const std::runtime_error& error) {
    throw PermanentError(failure + error.what());
  }
  throw PermanentError(failure + "it is neither JPEG nor PNG");
}

}  // namespace ballast
