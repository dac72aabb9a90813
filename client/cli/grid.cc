#include "client/cli/grid.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <set>

#include "common/status.h"
#include "common/text.h"

namespace ballast::cli {
namespace {

constexpr size_t kMostJobs = 256;
constexpr size_t kLongestName = 128;

// A comma inside brackets belongs to its value, as in "[0.9, 0.95],[0.9, 0.999]".
std::vector<std::string> SplitValues(std::string_view list) {
  std::vector<std::string> values(1);
  int depth = 0;
  for (const char letter : list) {
    if (letter == '[' || letter == '{') ++depth;
    if (letter == ']' || letter == '}') --depth;
    if (letter == ',' && depth <= 0) {
      values.emplace_back();
    } else {
      values.back() += letter;
    }
  }
  for (std::string& value : values) absl::StripAsciiWhitespace(&value);
  return values;
}

}  // namespace

absl::StatusOr<std::vector<GridPoint>> ExpandGrid(const std::vector<std::string>& lists) {
  std::vector<GridPoint> points(1);
  std::set<std::string> names;
  for (const std::string& list : lists) {
    const std::pair<std::string, std::string> split = absl::StrSplit(list, absl::MaxSplits('=', 1));
    const auto& [name, text] = split;
    const std::vector<std::string> values = SplitValues(text);
    if (name.empty() || std::ranges::count(values, "") > 0 || list != ValidUtf8(list)) {
      return absl::InvalidArgumentError("--grid takes NAME=VALUE,VALUE,..., not " + list);
    }
    if (!names.insert(name).second) {
      return absl::InvalidArgumentError("--grid: " + name + " is given twice");
    }
    if (points.size() * values.size() > kMostJobs) {
      return absl::InvalidArgumentError(
          absl::StrFormat("--grid: that makes more than the limit of %d jobs", kMostJobs));
    }
    for (const GridPoint& point : std::exchange(points, {})) {
      for (const std::string& value : values) points.emplace_back(point).emplace_back(name, value);
    }
  }
  return points;
}

absl::StatusOr<v1::JobSpec> SpecAt(const GridPoint& point, JobFile& file) {
  GridPoint placeholders;
  std::string suffix;
  for (const auto& [name, value] : point) {
    absl::StrAppend(&suffix, "-", name.substr(name.rfind('.') + 1), "=",
                    absl::StrReplaceAll(value, {{"/", "_"}, {" ", ""}}));
    const std::string placeholder = "{" + name + "}";
    if (std::ranges::any_of(file.spec().command(), [&](const std::string& word) {
          return absl::StrContains(word, placeholder);
        })) {
      placeholders.emplace_back(placeholder, value);
      continue;
    }
    RETURN_IF_ERROR(file.Set(absl::StrCat(name, "=", value),
                             absl::StrCat("--grid, with no ", placeholder, " in the command")));
  }
  ASSIGN_OR_RETURN(v1::JobSpec spec, file.Validated());
  for (std::string& word : *spec.mutable_command()) absl::StrReplaceAll(placeholders, &word);
  if (point.empty()) return spec;
  const std::string name = (spec.name().empty() ? "job" : spec.name()) + suffix;
  spec.set_name(ValidUtf8(name.substr(0, kLongestName)));
  return JobFile(spec).Validated();
}

}  // namespace ballast::cli
