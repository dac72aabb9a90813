#include "worker/engine/data/sample_stream.h"

#include <algorithm>
#include <bit>

#include "worker/engine/data/seeds.h"

namespace ballast {
namespace {

constexpr int kRounds = 12;
// Over very few values a Feistel network mixes poorly, so small sets are walked in a larger domain.
constexpr int kFewestHalfBits = 4;

// A Feistel network permutes the values of 2 x `half` bits. Applying it until the result is in
// range permutes any smaller set.
uint64_t Permute(uint64_t value, uint64_t size, uint64_t key) {
  const int half = std::max(kFewestHalfBits, (std::bit_width(size - 1) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t right = value & mask;
      value = (right << half) | ((value >> half) ^ (Scramble(key ^ (round << 32) ^ right) & mask));
    }
  } while (value >= size);
  return value;
}

}  // namespace

Sample SampleStream::At(int64_t position) const {
  int64_t index = position % epoch_samples_;
  if (shuffle_) {
    const uint64_t key = SeedFor(seed_, Purpose::kShuffle, position / epoch_samples_);
    index = static_cast<int64_t>(Permute(index, size_, key));
  }
  return {index, SeedFor(seed_, Purpose::kAugment, position)};
}

std::vector<Sample> SampleStream::Samples(Range positions) const {
  std::vector<Sample> samples;
  samples.reserve(positions.size());
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    samples.push_back(At(position));
  }
  return samples;
}

}  // namespace ballast
