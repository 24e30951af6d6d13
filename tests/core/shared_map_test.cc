#include "core/base/shared_map.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

namespace tensorops {
namespace {

using Model = std::map<std::string, int>;

TEST(SharedMap, EditsOfACopyShowAsItsChangesAndNowhereElse) {
  std::mt19937 random(1);
  SharedMap<int> map;
  Model model;
  for (int round = 0; round < 500; ++round) {
    const SharedMap<int> before = map;
    const Model old_model = model;
    std::set<std::string> touched;
    for (size_t edits = random() % 4; edits != 0; --edits) {
      const std::string name = std::to_string(random() % 30);
      touched.insert(name);
      if (random() % 3 == 0) {
        map.erase(name);
        model.erase(name);
      } else {
        const auto step = static_cast<int>(random() % 2);
        ASSERT_EQ(map[name] += step, model[name] += step);
      }
      ASSERT_EQ(map.contains(name), model.contains(name));
    }
    ASSERT_TRUE(std::ranges::equal(map, model));
    ASSERT_TRUE(std::ranges::equal(before, old_model));
    ASSERT_EQ(before == map, old_model == model);

    Model replayed = old_model;
    for (const auto& [name, old, next] : ChangesBetween(before, map)) {
      ASSERT_EQ(touched.erase(name), 1);
      ASSERT_EQ(old, before.Find(name));
      replayed.erase(name);
      if (next != nullptr) replayed[name] = *next;
    }
    ASSERT_EQ(replayed, model);
  }
}

}  // namespace
}  // namespace tensorops
