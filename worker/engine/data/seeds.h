// Every random choice in a job follows from its seed and from where the choice is made, so there is
// no generator state to save. Changing anything here changes the results of all jobs.
#pragma once

#include <cstdint>

namespace ballast {

enum class Purpose : uint8_t {
  kModel = 1,
  kShuffle = 2,
  kAugment = 3,
  kTraining = 4,
  kEvaluation = 5,
  kUpdate = 6,
  kCallback = 7,
  kStep = 8,
};

// SplitMix64's step and finalizer.
constexpr uint64_t Scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr uint64_t SeedFor(uint64_t seed, Purpose purpose, uint64_t a = 0, uint64_t b = 0) {
  return Scramble(Scramble(Scramble(Scramble(seed) ^ static_cast<uint64_t>(purpose)) ^ a) ^ b);
}

// The seed for a step's later calls, from that of its first.
constexpr uint64_t SeedForCall(uint64_t first, int call) {
  return call == 0 ? first : Scramble(first ^ Scramble(call));
}

}  // namespace ballast
