#include <atomic>
#include <random>
#include <thread>

#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

using MapModel = EveryStore;
RUN_ON_EVERY_STORE(MapModel);

Column MakeColumn(const std::vector<std::string>& cells, size_t width) {
  const std::vector<std::string_view> views(cells.begin(), cells.end());
  if (width == kVariableWidth) return {Vec(views), width};
  std::string bytes;
  for (const std::string& cell : cells) bytes += cell;
  return {Must(Tensor::FromBytes(DType::kUint8, {std::ssize(bytes)}, bytes)), width};
}

// Distinct for distinct numbers, and of lengths on both sides of what a Blob holds inline.
std::string MakeCell(uint32_t number, size_t width) {
  std::string cell(width == kVariableWidth ? 3 + number % 40 : width, static_cast<char>(number));
  return cell.replace(0, 3, reinterpret_cast<const char*>(&number), 3);
}

void ExpectLookupsMatch(const Map& map, const std::vector<std::string>& keys,
                        const TestStore::Cells& model) {
  const RowLayout layout = map.codec().layout();
  const auto found = std::make_unique<bool[]>(keys.size());
  std::string fixed(keys.size() * layout.value_width, 0);
  std::vector<Blob> blobs(keys.size());
  const bool variable = layout.value_width == kVariableWidth;
  OpContext context;
  ASSERT_OK(map.Lookup(
      context, MakeColumn(keys, layout.key_width),
      {found.get(), variable ? nullptr : fixed.data(), variable ? blobs.data() : nullptr}));
  for (size_t i = 0; i < keys.size(); ++i) {
    ASSERT_EQ(found[i], model.contains(keys[i]));
    if (!found[i]) continue;
    ASSERT_TRUE(model.at(keys[i]) ==
                (variable ? std::string(blobs[i].view())
                          : fixed.substr(i * layout.value_width, layout.value_width)));
  }
}

TEST_P(MapModel, RandomWritesScansAndRestartsMatchAPlainMap) {
  const TensorSpec text{DType::kString};
  const TensorSpec odd{DType::kUint8, {3}};
  // The first has 1,020 rows to a page, so it grows and shrinks across pages.
  for (const MapSpec& spec : {FloatRows(512), MapSpec{odd, odd}, MapSpec{text, odd},
                              MapSpec{odd, text}, MapSpec{text, text}}) {
    const RowLayout layout = RowCodec(spec).layout();
    ASSERT_OK(store_.Import({"m", spec, true, 0, true}));
    std::mt19937 random(static_cast<uint32_t>(layout.key_width + layout.value_width));
    TestStore::Cells model;
    std::unique_ptr<MapCursor> cursor;
    TestStore::Cells model_at_cursor;
    for (int step = 0; step < 120; ++step) {
      SCOPED_TRACE(step);
      std::shared_ptr<Map> map = Must(store_->Open({}, "m"));
      std::vector<std::string> keys(1 + random() % (step % 2 == 0 ? 600 : 3));
      for (std::string& key : keys) key = MakeCell(random() % 4000, layout.key_width);
      ExpectLookupsMatch(*map, keys, model);

      Mutation mutation{Mutation::Kind::kErase, {MakeColumn(keys, layout.key_width)}};
      size_t erased = 0;
      if (random() % 10 < (step < 60 ? 8U : 1U)) {
        std::vector<std::string> values;
        values.reserve(keys.size());
        for (const std::string& key : keys) {
          model[key] = values.emplace_back(MakeCell(random(), layout.value_width));
        }
        mutation.kind = Mutation::Kind::kInsert;
        mutation.rows.values = MakeColumn(values, layout.value_width);
      } else {
        for (const std::string& key : keys) erased += model.erase(key);
      }
      ASSERT_EQ(Must(map->Write({}, mutation)), erased);
      ASSERT_EQ(Must(map->Describe({})).size, model.size());

      // A scan of Redis keeps no old values, so it has to end before the next write.
      if (step % 20 == (store_.redis ? 19 : 10)) {
        cursor = Must(map->Scan({}));
        model_at_cursor = model;
      }
      if (step % 20 == 19) {
        ASSERT_TRUE(TestStore::ReadAll(*cursor) == model_at_cursor);
        cursor.reset();
        map.reset();
        Restart();
        ASSERT_TRUE(store_.Everything().begin()->second == model);
      }
    }
  }
}

// Runs `read` on two threads, over and over, while `write` runs.
void WhileReading(const std::function<void()>& read, const std::function<void()>& write) {
  std::atomic<bool> done = false;
  const auto loop = [&] {
    do {
      read();
    } while (!done && !::testing::Test::HasFailure());
  };
  std::thread first(loop);
  std::thread second(loop);
  write();
  done = true;
  first.join();
  second.join();
}

TEST_P(MapModel, ReadersSeeWholeValuesAndScansWholeBatches) {
  constexpr int64_t kSteady = 300;
  constexpr int64_t kWidth = 256;
  ASSERT_OK(store_.Import({"m", FloatRows(kWidth)}, {Filled(0, kSteady, kWidth, 0)}));
  const auto read = [&] {
    const Tensor values = Must(store_.GetAll("m", KeyRange(0, kSteady))).values;
    for (size_t row = 0; row < kSteady; ++row) {
      ASSERT_TRUE(IsUniform(values.Rows(row, 1)));
    }
    std::map<std::string, int64_t> rows_by_value;
    for (const auto& [key, value] :
         TestStore::ReadAll(*Must(Must(store_->Open({}, "m"))->Scan({})))) {
      if (LoadUnaligned<int64_t>(key.data()) < kSteady) ++rows_by_value[value];
    }
    ASSERT_EQ(rows_by_value.size(), 1);
    ASSERT_EQ(rows_by_value.begin()->second, kSteady);
  };
  WhileReading(read, [&] {
    std::vector<std::jthread> writers;
    for (int64_t writer = 1; writer <= 3; ++writer) {
      writers.emplace_back([&, writer] {
        for (int round = 0; round < 8; ++round) {
          const auto value = static_cast<float>(writer * 100 + round);
          const MapEntries own = Filled(writer * 10'000, 1'500, kWidth, value);
          EXPECT_OK(store_.On("m", BatchInsert, Filled(0, kSteady, kWidth, value)));
          EXPECT_OK(store_.On("m", BatchInsert, own));
          EXPECT_EQ(Must(store_.On("m", BatchErase, own.keys)), 1'500);
        }
      });
    }
  });
  const auto served = store_.Everything();
  Restart();
  EXPECT_TRUE(store_.Everything() == served);
}

TEST_P(MapModel, AReaderSeesOneVersionOfAReplacedOrSwappedMap) {
  const auto import = [&](const std::string& name, int version) {
    EXPECT_OK(store_.Import({name, FloatRows(8), true},
                            {Filled(0, 2'000, 8, static_cast<float>(version))}));
  };
  import("live", 0);
  WhileReading(
      [&] { ASSERT_TRUE(IsUniform(Must(store_.GetAll("live", KeyRange(0, 2'000))).values)); },
      [&] {
        for (int version = 1; version < 20; version += 2) {
          import("live", version);
          import("next", version + 1);
          EXPECT_OK(store_->Swap({}, std::vector<SwapPair>{{"next", "live"}}, false));
          EXPECT_OK(store_->Delete({}, "next", 0));
        }
      });
  EXPECT_EQ(Must(store_.Get("live", Tensor::Scalar(0))).values<float>()[0], 20);
}

TEST_P(MapModel, ConcurrentSwapsAreEachSeenWhole) {
  std::map<uint64_t, uint64_t> partners;
  for (const std::string side : {"", ".next"}) {
    const uint64_t a = Must(store_.Import({"a" + side})).map_id;
    partners[a] = Must(store_.Import({"b" + side})).map_id;
  }
  const auto before = store_.Everything();
  const auto swap_often = [&] {
    for (int round = 0; round < 25; ++round) {
      EXPECT_OK(store_->Swap({}, std::vector<SwapPair>{{"a.next", "a"}, {"b.next", "b"}}, false));
    }
  };
  WhileReading(
      [&] {
        const auto maps = Must(store_->OpenAll({}, std::vector<std::string>{"a", "b"}));
        ASSERT_EQ(partners.at(maps[0]->id()), maps[1]->id());
      },
      [&] {
        const std::jthread other(swap_often);
        swap_often();
      });
  EXPECT_EQ(store_.Everything(), before);
}

}  // namespace
}  // namespace tensorops
