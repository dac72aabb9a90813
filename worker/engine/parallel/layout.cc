#include "worker/engine/parallel/layout.h"

#include <numeric>

namespace ballast {

int Layout::HostOf(int replica) const {
  const int small = replicas / workers;
  const int on_larger_hosts = (replicas % workers) * (small + 1);
  if (replica < on_larger_hosts) return replica / (small + 1);
  return (replicas % workers) + ((replica - on_larger_hosts) / small);
}

Range Layout::GroupOf(int replica) const {
  const int begin = replica / group_size * group_size;
  return {begin, std::min(begin + group_size, replicas)};
}

std::vector<Layout::Wave> Layout::Waves() const {
  std::vector<Wave> waves;
  Wave spanning{.shared = true};
  const Range mine = hosted();
  for (auto replica = static_cast<int>(mine.begin); replica < mine.end; ++replica) {
    const Range group = GroupOf(replica);
    if (group.begin < mine.begin || group.end > mine.end) {
      spanning.replicas.push_back(replica);
      continue;
    }
    if (replica == group.begin) waves.emplace_back();
    waves.back().replicas.push_back(replica);
  }
  if (!spanning.replicas.empty()) waves.push_back(spanning);
  for (int worker = 1; worker < workers; ++worker) {
    if (HostedBy(worker).begin % group_size != 0) waves.back().shared = true;
  }
  return waves;
}

Layout::Wave Layout::OneWave() const {
  Wave wave{std::vector<int>(hosted().size()), Waves().back().shared};
  std::iota(wave.replicas.begin(), wave.replicas.end(), hosted().begin);
  return wave;
}

}  // namespace ballast
