#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <set>

#include "worker/engine/data/sample_stream.h"
#include "worker/engine/device/staging.h"

namespace ballast {
namespace {

TEST(SampleStream, EachEpochIsAPermutation) {
  for (const int64_t size : {1, 2, 3, 255, 256, 257, 5000}) {
    const SampleStream stream(size, 7, /*shuffle=*/true);
    for (const int64_t epoch : {0, 1, 1'000'000}) {
      std::set<int64_t> seen;
      for (const Sample& sample : stream.Samples({epoch * size, (epoch + 1) * size}))
        seen.insert(sample.index);
      EXPECT_EQ(std::ssize(seen), size);
      EXPECT_EQ(*seen.rbegin(), size - 1);
    }
  }
}

TEST(SampleStream, EveryOrderOfASmallSetIsAboutAsLikely) {
  const SampleStream stream(4, 1, /*shuffle=*/true);
  std::map<int64_t, int> orders;
  for (int64_t epoch = 0; epoch < 24'000; ++epoch) {
    int64_t order = 0;
    for (const Sample& sample : stream.Samples({epoch * 4, (epoch + 1) * 4}))
      order = (order * 4) + sample.index;
    ++orders[order];
  }
  ASSERT_EQ(orders.size(), 24);
  for (const auto& [order, count] : orders) EXPECT_NEAR(count, 1000, 130);  // Four deviations.
}

TEST(Staging, CopiesAnyRangeInRowMajorOrderWhateverTheStrides) {
  const at::Tensor values = at::arange(2 * 3 * 2 * 2, at::kFloat).view({2, 3, 2, 2});
  const at::Tensor source = values.contiguous(at::MemoryFormat::ChannelsLast);
  for (int64_t begin = 0; begin < values.numel(); ++begin) {
    for (int64_t end = begin; end <= values.numel(); ++end) {
      const at::Tensor bytes = at::empty({4 * (end - begin)}, at::kByte);
      CopyOut(source, 4 * begin, bytes);
      const at::Tensor target = at::zeros_like(source);
      CopyIn(target, 4 * begin, bytes);
      ASSERT_TRUE(target.equal(values * ((values >= begin) & (values < end))));
      ASSERT_TRUE(bytes.equal(values.view(-1).view(at::kByte).slice(0, 4 * begin, 4 * end)));
    }
  }
}

}  // namespace
}  // namespace ballast
