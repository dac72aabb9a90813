#include "client/cli/chart.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace ballast::cli {
namespace {

constexpr int kColumns = 64;
constexpr int kRows = 14;
constexpr int kLabelWidth = 10;
constexpr char kOverlap = '*';
// Values that span more than this factor get a logarithmic axis, or the largest would flatten the
// rest.
constexpr double kWidestLinearRange = 30;

// By column, the mean of the points that fall in it.
std::map<int, double> MeansByColumn(const v1::Comparison::Curve& curve, int64_t last_step) {
  std::map<int, std::pair<double, int>> sums;
  for (int i = 0; i < curve.steps_size(); ++i) {
    auto& [mean, count] = sums[static_cast<int>(curve.steps(i) * (kColumns - 1) / last_step)];
    ++count;
    mean += (curve.values(i) / count) - (mean / count);
  }
  std::map<int, double> means;
  for (const auto& [column, sum] : sums) means[column] = sum.first;
  return means;
}

}  // namespace

char MarkOf(int index) {
  constexpr std::string_view kMarks =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789#@";
  return kMarks[index % kMarks.size()];
}

std::vector<std::string> DrawChart(
    const google::protobuf::RepeatedPtrField<v1::Comparison::Curve>& curves) {
  int64_t last_step = 1;
  for (const v1::Comparison::Curve& curve : curves) {
    if (!curve.steps().empty()) last_step = std::max(last_step, *curve.steps().rbegin());
  }
  std::vector<std::map<int, double>> means;
  double low = INFINITY;
  double high = -INFINITY;
  for (const v1::Comparison::Curve& curve : curves) {
    for (const auto& [column, value] : means.emplace_back(MeansByColumn(curve, last_step))) {
      low = std::min(low, value);
      high = std::max(high, value);
    }
  }
  if (low > high) return {};
  const bool logarithmic = low > 0 && high > kWidestLinearRange * low;
  // Halved, so that no difference overflows.
  const auto place = [&](double value) { return logarithmic ? std::log(value) : value / 2; };
  const double range = place(high) - place(low);

  std::vector<std::string> lines(kRows, std::string(kColumns, ' '));
  for (int job = 0; job < std::ssize(means); ++job) {
    for (const auto& [column, value] : means[job]) {
      const double depth = range > 0 ? (place(high) - place(value)) / range : 1;
      char& cell = lines[std::lround(depth * (kRows - 1))][column];
      cell = cell == ' ' ? MarkOf(job) : kOverlap;
    }
  }
  for (int row = 0; row < kRows; ++row) {
    const std::string label =
        row % (kRows - 1) == 0 ? absl::StrFormat("%.4g", row == 0 ? high : low) : "";
    lines[row].erase(lines[row].find_last_not_of(' ') + 1);
    lines[row] = absl::StrFormat("%*s |%s", kLabelWidth,
                                 row == kRows / 2 && logarithmic ? "log scale" : label, lines[row]);
  }
  lines.push_back(absl::StrFormat("%*s +%s", kLabelWidth, "", std::string(kColumns, '-')));
  lines.push_back(absl::StrFormat("%*s  0%*d", kLabelWidth, "step", kColumns - 1, last_step));
  return lines;
}

}  // namespace ballast::cli
