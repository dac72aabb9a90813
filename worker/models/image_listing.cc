#include "worker/models/image_listing.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <array>
#include <format>
#include <map>
#include <optional>
#include <ranges>
#include <regex>
#include <set>

#include "worker/task.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostShown = 20;

std::string Lower(std::string text) {
  for (char& letter : text)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

std::string Listed(std::vector<std::string> items) {
  if (const size_t all = items.size(); all > kMostShown) {
    items.resize(kMostShown);
    items.push_back(std::format("and {} more", all - kMostShown));
  }
  return c10::Join(", ", items);
}

// What editors and archivers leave behind.
bool IsClutter(const std::string& name) {
  return name.starts_with('.') || name == "__MACOSX" || name == "__pycache__" || name == "@eaDir" ||
         name == "Thumbs.db" || name == "desktop.ini";
}

// The endings of torchvision's ImageFolder count too, so that no file that it trains on is left
// out: one that cannot be read fails the job.
bool IsImageEnding(const std::string& ending) {
  static const std::set<std::string> kEndings = {".jpg", ".jpeg", ".jpe",  ".jfif", ".png", ".bmp",
                                                 ".gif", ".tif",  ".tiff", ".webp", ".ppm", ".pgm"};
  return kEndings.contains(ending);
}

// Follows links. A broken one counts as a file.
bool IsFolder(const fs::directory_entry& entry) {
  std::error_code ignored;
  return entry.is_directory(ignored);
}

// Sorted, because each file system lists in an order of its own.
std::vector<fs::directory_entry> Entries(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!IsClutter(entry.path().filename())) entries.push_back(entry);
  }
  std::ranges::sort(entries);
  return entries;
}

// A folder that has the name of a split.
struct Split {
  // Training, then the others from the best for evaluation to the worst.
  static constexpr std::array kWords = {"train", "val", "dev", "eval", "test"};

  size_t word = 0;
  // "seg_" in "seg_train".
  std::string prefix;
  fs::path path;

  bool is_training() const { return word == 0; }
  // So that of several names for one word, the plain one comes first.
  auto Rank() const { return std::tuple(prefix, word, path.filename() != kWords.at(word), path); }
};

std::optional<Split> AsSplit(const fs::path& path) {
  static const std::regex kName(
      "(|.*[-_ ])(train|training|val|valid|validation|dev|eval|evaluation|test|testing)"
      "[-_ ]?(set|data|dataset|images|split)?[0-9]*");
  const std::string name = Lower(path.filename());
  std::smatch match;
  if (!std::regex_match(name, match, kName)) return std::nullopt;
  const auto* word = std::ranges::find_if(
      Split::kWords, [&](const char* each) { return match.str(2).starts_with(each); });
  return Split{static_cast<size_t>(word - Split::kWords.begin()), match.str(1), path};
}

// Finds the images in folders, and keeps count of all else.
class Scanner {
 public:
  // Each class's images, by its name.
  using Classes = std::map<std::string, std::vector<std::string>>;

  explicit Scanner(fs::path root) : root_(std::move(root)) {}

  Classes ClassesIn(const fs::path& folder) {
    Classes classes;
    for (const fs::directory_entry& entry : Entries(folder)) {
      if (!IsFolder(entry)) {
        LeaveOut(entry);
        continue;
      }
      std::vector<std::string> images;
      Walk(entry, {fs::canonical(folder)}, images);
      if (images.empty()) {
        folders_.push_back(Relative(entry) + " (no images)");
      } else {
        classes[entry.path().filename()] = std::move(images);
      }
    }
    return classes;
  }

  void LeaveOut(const fs::directory_entry& entry) {
    if (IsFolder(entry)) {
      folders_.push_back(Relative(entry));
    } else {
      ++files_[Lower(entry.path().extension())];
    }
  }

  std::string LeftOut() const {
    std::vector<std::string> files;
    files.reserve(files_.size());
    for (const auto& [ending, count] : files_) {
      files.push_back(std::format("{} {}{}file{}", count, ending, ending.empty() ? "other " : " ",
                                  count == 1 ? "" : "s"));
    }
    return Listed(files) + (files.empty() || folders_.empty() ? "" : "; ") + Listed(folders_);
  }

 private:
  std::string Relative(const fs::path& path) const { return path.lexically_relative(root_); }

  // `above` are the real paths of the folders that led here.
  void Walk(const fs::path& folder, std::vector<fs::path> above, std::vector<std::string>& images) {
    const fs::path real = fs::canonical(folder);
    if (std::ranges::any_of(above, [&](const fs::path& each) {
          return std::ranges::mismatch(real, each).in1 == real.end();
        })) {
      folders_.push_back(Relative(folder) + " (a link to a folder that holds it)");
      return;
    }
    above.push_back(real);
    for (const fs::directory_entry& entry : Entries(folder)) {
      if (IsFolder(entry)) {
        Walk(entry, above, images);
      } else if (IsImageEnding(Lower(entry.path().extension()))) {
        images.push_back(entry.path());
      } else {
        LeaveOut(entry);
      }
    }
  }

  const fs::path root_;
  // How many have each ending.
  std::map<std::string, int64_t> files_;
  std::vector<std::string> folders_;
};

struct Splits {
  fs::path training;
  // The best first.
  std::vector<fs::path> evaluation;
};

bool HasFolders(const fs::path& folder) { return std::ranges::any_of(Entries(folder), IsFolder); }

// Null if the root's folders are classes, one of which may well be "train" or "blood_test".
std::optional<Splits> FindSplits(const fs::path& root) {
  std::vector<Split> named;
  size_t folders = 0;
  for (const fs::directory_entry& entry : Entries(root)) {
    if (!IsFolder(entry)) continue;
    ++folders;
    if (std::optional<Split> split = AsSplit(entry)) named.push_back(*std::move(split));
  }
  std::ranges::sort(named, {}, &Split::Rank);
  std::vector<Splits> found;
  for (const Split& training : named | std::views::filter(&Split::is_training)) {
    Splits splits{training.path};
    for (const Split& each : named) {
      if (!each.is_training() && each.prefix == training.prefix)
        splits.evaluation.push_back(each.path);
    }
    const bool alone = training.prefix.empty() && HasFolders(training.path);
    if (alone || !splits.evaluation.empty()) found.push_back(std::move(splits));
  }
  if (found.size() > 1 && found[0].training.filename() != "train") {
    std::vector<std::string> names;
    names.reserve(found.size());
    for (const Splits& each : found) names.push_back(each.training.filename());
    throw PermanentError(root.string() + " has several folders for training: " + Listed(names));
  }
  if (!found.empty()) return found[0];
  if (folders > 0 && named.size() == folders &&
      std::ranges::all_of(named, &std::string::empty, &Split::prefix)) {
    throw PermanentError(root.string() +
                         " has splits, but no folder for training with class folders in it");
  }
  return std::nullopt;
}

std::vector<LabelledFile> Labelled(const fs::path& folder, const Scanner::Classes& found,
                                   const std::vector<std::string>& classes) {
  std::vector<LabelledFile> files;
  for (const auto& [name, images] : found) {
    const auto known = std::ranges::lower_bound(classes, name);
    if (known == classes.end() || *known != name) {
      throw PermanentError((folder / name).string() + " is not a class of the training set");
    }
    for (const std::string& path : images) files.push_back({path, known - classes.begin()});
  }
  std::ranges::sort(files);
  return files;
}

std::string Summary(const fs::path& folder, const Scanner::Classes& classes) {
  size_t total = 0;
  std::vector<std::string> sizes;
  for (const auto& [name, images] : classes) {
    total += images.size();
    sizes.push_back(std::format("{} {}", name, images.size()));
  }
  return std::format("{} has {} images in {} classes: {}", folder.string(), total, classes.size(),
                     Listed(sizes));
}

// Takes the first split that has labels, which a test set often lacks. Returns its folder.
fs::path AddEvaluation(const Splits& splits, Scanner& scanner, ImageListing& listing) {
  for (const fs::path& folder : splits.evaluation) {
    const Scanner::Classes classes = scanner.ClassesIn(folder);
    if (classes.empty()) continue;
    listing.evaluation = Labelled(folder, classes, listing.classes);
    listing.summary += ". " + Summary(folder, classes);
    return folder;
  }
  for (const fs::path& folder : splits.evaluation) {
    if (Entries(folder).empty()) continue;
    throw PermanentError(
        std::format("{} has no class folders of images. To train without it, give --data={}",
                    folder.string(), splits.training.string()));
  }
  return {};
}

}  // namespace

ImageListing ListImages(const fs::path& root) {
  const std::optional<Splits> splits = FindSplits(root);
  const fs::path training = splits ? splits->training : root;
  Scanner scanner(root);
  const Scanner::Classes classes = scanner.ClassesIn(training);
  if (classes.empty()) {
    const std::string rest = scanner.LeftOut();
    throw PermanentError(std::format("{} has {} class folders of images{}{}", training.string(),
                                     splits ? "no" : "neither IDX files nor",
                                     rest.empty() ? "" : ". It has ", rest));
  }
  // Most likely the data is one level down, and the loss would be 0 from the start.
  if (classes.size() == 1) {
    throw PermanentError(std::format(
        "{} has only one class, {}. Give the folder that holds the classes or the splits",
        training.string(), classes.begin()->first));
  }
  ImageListing listing{.summary = Summary(training, classes)};
  std::ranges::copy(std::views::keys(classes), std::back_inserter(listing.classes));
  listing.training = Labelled(training, classes, listing.classes);
  if (splits) {
    const fs::path evaluation = AddEvaluation(*splits, scanner, listing);
    for (const fs::directory_entry& entry : Entries(root)) {
      if (entry.path() != training && entry.path() != evaluation) scanner.LeaveOut(entry);
    }
  }
  listing.left_out = scanner.LeftOut();
  return listing;
}

}  // namespace ballast
