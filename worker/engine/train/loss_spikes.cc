#include "worker/engine/train/loss_spikes.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <numeric>

#include "common/loss_spikes.h"

namespace ballast {
namespace {

constexpr size_t kMostRecentSteps = 100;
constexpr size_t kFewestRecentSteps = 8;
constexpr double kDeviations = 6;
// So that a loss which hardly moves does not make a spike of any rise.
constexpr double kLeastDeviationOverMean = 0.01;
// A gradient's norm has a long tail even in a healthy run.
constexpr double kLeastNormFactor = 3;
constexpr int64_t kMostSpikesInARow = 10;

double Ceiling(const std::vector<double>& recent) {
  const auto count = static_cast<double>(recent.size());
  const double mean = std::accumulate(recent.begin(), recent.end(), 0.0) / count;
  double squares = 0;
  for (const double each : recent) squares += (each - mean) * (each - mean);
  const double deviation =
      std::max(std::sqrt(squares / count), kLeastDeviationOverMean * std::abs(mean));
  return std::ranges::max(recent) + (kDeviations * deviation);
}

// With `margin` more steps at the end of each range.
bool IsInRanges(const Settings& settings, int64_t step, int64_t margin) {
  return std::ranges::any_of(settings.skip_steps, [&](const auto& range) {
    return step >= range.first && step <= range.second + margin;
  });
}

}  // namespace

bool IsListedToSkip(const Settings& settings, const Progress& progress) {
  return IsInRanges(settings, progress.step + 1, 0);
}

std::string DescribeSpike(const Settings& settings, const Progress& progress, double loss,
                          double norm) {
  if (settings.on_loss_spike == LossSpikePolicy::kIgnore ||
      progress.recent_losses.size() < kFewestRecentSteps || progress.recent_norms.empty() ||
      progress.spikes_in_a_row >= kMostSpikesInARow) {
    return "";
  }
  const auto describe = [](std::string_view what, double value, const std::vector<double>& recent) {
    return std::format("{} is {:.4g}, and was at most {:.4g} in the last {} steps", what, value,
                       std::ranges::max(recent), recent.size());
  };
  if (loss > Ceiling(progress.recent_losses))
    return describe("the loss", loss, progress.recent_losses);
  const std::vector<double>& norms = progress.recent_norms;
  if (norm <= std::max(Ceiling(norms), kLeastNormFactor * std::ranges::max(norms))) return "";
  return describe("the gradient's norm", norm, norms);
}

bool SpikeRollsBack(const Settings& settings, const Progress& progress) {
  return settings.on_loss_spike == LossSpikePolicy::kRollback &&
         !IsInRanges(settings, progress.step + 1, kStepsLeftOutForSpike);
}

void RememberStep(const Settings& settings, double loss, double norm, Progress& progress) {
  if (settings.on_loss_spike == LossSpikePolicy::kIgnore) return;
  const bool is_new_level = std::exchange(progress.spikes_in_a_row, 0) >= kMostSpikesInARow;
  for (const auto& [recent, value] :
       {std::pair(&progress.recent_losses, loss), {&progress.recent_norms, norm}}) {
    if (is_new_level) recent->clear();
    if (recent->size() >= kMostRecentSteps) recent->erase(recent->begin());
    recent->push_back(value);
  }
}

}  // namespace ballast
