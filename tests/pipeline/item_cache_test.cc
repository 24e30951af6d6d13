#include "core/pipeline/item_cache.h"

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <thread>
#include <vector>

namespace tensorops {
namespace {

using Digest = ItemCache::Digest;

// Each number stands for a row, whose width and bytes follow from it.
struct Row {
  explicit Row(uint64_t number) : head(number % 7, '\0'), tail(number % 11 * 23, '\0') {
    std::mt19937_64 random(number);
    digest = {random(), random()};
    for (std::string* part : {&head, &tail}) {
      for (char& byte : *part) byte = static_cast<char>(random() % 2);
    }
  }

  void InsertInto(ItemCache& cache) const {
    const ItemCache::Part<const char> parts[] = {{head.data(), head.size()},
                                                 {tail.data(), tail.size()}};
    cache.Insert({&digest, 1}, parts);
  }

  // Fails the test if the cache has other bytes.
  bool IsIn(const ItemCache& cache) const {
    std::string bytes(head.size() + tail.size(), 'x');
    const ItemCache::Part<char> parts[] = {{bytes.data(), head.size()},
                                           {bytes.data() + head.size(), tail.size()}};
    bool found = false;
    cache.Find({&digest, 1}, parts, &found);
    EXPECT_EQ(bytes, found ? head + tail : std::string(bytes.size(), 'x'));
    return found;
  }

  Digest digest;
  std::string head;
  std::string tail;
};

TEST(ItemCache, KeepsWhatFits) {
  ItemCache cache(4 * kMiB);
  for (uint64_t number = 0; number < 2000; ++number) Row(number).InsertInto(cache);
  for (uint64_t number = 0; number < 4000; ++number) {
    EXPECT_EQ(Row(number).IsIn(cache), number < 2000) << number;
  }
}

TEST(ItemCache, NeverGivesARowThatWasPartlyOverwritten) {
  ItemCache cache(16 * kKiB);
  const auto work = [&](uint64_t seed) {
    std::mt19937_64 random(seed);
    size_t hits = 0;
    for (int i = 0; i < 10'000; ++i) {
      const Row row(random() % 200);
      row.IsIn(cache) ? void(++hits) : row.InsertInto(cache);
    }
    EXPECT_GT(hits, 1000);
    EXPECT_LT(hits, 9000);
  };
  std::thread other(work, 1);
  work(2);
  other.join();
  EXPECT_LE(cache.bytes(), 16 * kKiB);
}

TEST(ItemCache, TheNewestRowIsAlwaysThere) {
  ItemCache cache(8 * kKiB);
  for (uint64_t number = 0; number < 1000; ++number) {
    Row(number).InsertInto(cache);
    EXPECT_TRUE(Row(number).IsIn(cache)) << number;
  }
}

TEST(ItemCache, TakesNoRowThatWouldFlushIt) {
  for (const size_t bytes : {size_t{0}, 2 * kKiB}) {
    ItemCache cache(bytes);
    Row(10).InsertInto(cache);
    EXPECT_FALSE(Row(10).IsIn(cache));
    EXPECT_EQ(cache.bytes(), 0);
  }
}

}  // namespace
}  // namespace tensorops
