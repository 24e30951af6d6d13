#include "core/maps/table/table.h"

#include <limits>
#include <map>
#include <random>
#include <string>

#include "tests/support/tables.h"

namespace tensorops {
namespace {

using Ids = std::vector<uint64_t>;

Ids IdRange(uint64_t first, size_t count, uint64_t step = 1) {
  Ids ids(count);
  for (size_t i = 0; i < count; ++i) ids[i] = first + i * step;
  return ids;
}

// Each cell starts with as much of its number as fits.
Column CellsOf(const Ids& numbers, size_t width) {
  std::string bytes(numbers.size() * width, 0);
  for (size_t i = 0; i < numbers.size(); ++i) {
    std::memcpy(&bytes[i * width], &numbers[i], std::min(width, sizeof(uint64_t)));
  }
  return {Must(Tensor::FromBytes(DType::kUint8, {std::ssize(bytes)}, bytes)), width};
}

// A table that is checked against a plain map at each call.
class CheckedTable {
 public:
  using Model = std::map<std::string, uint64_t>;

  explicit CheckedTable(RowLayout layout) : layout_(layout), table_(layout, memory_) {}

  const Table* operator->() const { return &table_; }
  void PutInKeyOrder() { table_.PutInKeyOrder(); }
  const Model& model() const { return model_; }

  void Insert(const Ids& ids) {
    const Ids stamps = IdRange(next_stamp_, ids.size());
    next_stamp_ += ids.size();
    const Rows rows = {CellsOf(ids, layout_.key_width), CellsOf(stamps, layout_.value_width)};
    Table::Growth growth;
    table_.AddGrowth(rows, growth);
    const size_t reserved = table_.bytes() + table_.BytesFor(growth);
    table_.Insert(rows);
    for (size_t i = 0; i < ids.size(); ++i) model_[std::string(rows.keys[i])] = stamps[i];
    EXPECT_LE(table_.bytes(), reserved);
    EXPECT_EQ(table_.size(), model_.size());
  }

  void Erase(const Ids& ids) {
    const Column keys = CellsOf(ids, layout_.key_width);
    size_t erased = 0;
    for (size_t i = 0; i < ids.size(); ++i) erased += model_.erase(std::string(keys[i]));
    const size_t bytes_before = table_.bytes();
    EXPECT_EQ(table_.Erase(keys), erased);
    EXPECT_LE(table_.bytes(), bytes_before);
  }

  void Check(const Ids& ids) const {
    const Column keys = CellsOf(ids, layout_.key_width);
    const auto found = std::make_unique<bool[]>(ids.size());
    std::string values(ids.size() * layout_.value_width, 0);
    table_.Lookup(keys, 0, ids.size(), {.found = found.get(), .fixed_values = values.data()});
    for (size_t i = 0; i < ids.size(); ++i) {
      const auto row = model_.find(std::string(keys[i]));
      ASSERT_EQ(found[i], row != model_.end()) << ids[i];
      if (!found[i]) continue;
      ASSERT_EQ(LoadUnaligned<uint64_t>(&values[i * layout_.value_width]), row->second) << ids[i];
    }
  }

 private:
  const RowLayout layout_;
  Quota memory_{std::numeric_limits<size_t>::max()};
  Table table_;
  Model model_;
  uint64_t next_stamp_ = 1;
};

CheckedTable::Model ReadSnapshot(TableSnapshot& snapshot) {
  CheckedTable::Model seen;
  while (true) {
    const Rows rows = snapshot.Next(100'000, MapCursor::Parts::kKeysAndValues);
    if (rows.keys.size() == 0) return seen;
    for (size_t i = 0; i < rows.keys.size(); ++i) {
      const auto stamp = LoadUnaligned<uint64_t>(rows.values[i].data());
      EXPECT_TRUE(seen.emplace(rows.keys[i], stamp).second);
    }
  }
}

TEST(TableModel, OnlyAWholeRangeOfIdsIsPutInKeyOrder) {
  constexpr uint64_t kIds = 1500;
  for (const RowLayout layout : {RowLayout{8, 8}, {8, 4096}, {4, 12}, {2, 9}}) {
    for (const uint64_t first : {0, 1}) {
      Ids ids = IdRange(first, kIds);
      std::shuffle(ids.begin(), ids.end(), std::mt19937(layout.value_width));
      CheckedTable table(layout);
      table.Insert(ids);
      table.PutInKeyOrder();
      const Column stored = table->KeysWhere(0, kIds, [](std::string_view) { return true; });
      EXPECT_TRUE(stored.cells() ==
                  CellsOf(first == 0 ? IdRange(0, kIds) : ids, layout.key_width).cells());
      table.Check(IdRange(0, kIds + 2));
      table.Erase({7, 900});
      table.Insert({kIds + 1, 7});
      table.Check(IdRange(0, kIds + 2));
    }
  }
}

TEST(TableModel, IdsMayTurnSparseAndDenseAgainUnderSnapshots) {
  constexpr uint64_t kIds = 1500;
  // The second has 511 rows to a page. The keys of the last are too long to be their own words.
  for (const RowLayout layout : {RowLayout{8, 8}, {8, 4096}, {4, 12}, {2, 9}, {12, 8}}) {
    SCOPED_TRACE(layout.value_width);
    std::mt19937_64 random(layout.key_width + layout.value_width);
    CheckedTable table(layout);
    Ids strays;
    std::optional<TableSnapshot> snapshot;
    CheckedTable::Model model_at_snapshot;
    for (int step = 0; step < 150; ++step) {
      SCOPED_TRACE(step);
      Ids ids(1 + random() % (step % 2 == 0 ? 700 : 3));
      for (uint64_t& id : ids) id = random() % kIds;
      const uint64_t choice = random() % 10;
      if (step % 50 == 0) {
        table.Erase(strays);
        table.Erase(IdRange(0, kIds));
        table.Insert(IdRange(0, random() % kIds));
      } else if (choice < 4) {
        table.Insert(ids);
      } else if (choice < 7) {
        table.Erase(ids);
      } else if (choice < 8) {
        strays.push_back(random() >> random() % 54);
        table.Insert({strays.back()});
      } else {
        table.Erase(std::exchange(strays, {}));
      }
      ids.insert(ids.end(), strays.begin(), strays.end());
      ids.insert(ids.end(), {0, table->size(), 2 * kIds, ~uint64_t{0}});
      table.Check(step % 10 == 0 ? IdRange(0, kIds) : ids);
      if (step % 15 != 0) continue;
      if (snapshot) {
        ASSERT_TRUE(ReadSnapshot(*snapshot) == model_at_snapshot);
      }
      snapshot = table->Snapshot();
      model_at_snapshot = table.model();
    }
  }
}

TEST(TableModel, ASmallHashedTableSurvivesEndlessTurnover) {
  std::mt19937_64 random(1);
  CheckedTable table({8, 8});
  Ids ids(15);
  for (int step = 0; step < 2000; ++step) {
    uint64_t& id = ids[random() % ids.size()];
    const uint64_t old = std::exchange(id, random());
    table.Erase({old});
    table.Insert({id});
    table.Check(ids);
    table.Check({old});
  }
}

// What form the index has shows in the table's size.
TEST(TableModel, DenseIdsInAnyOrderNeedNoHashTable) {
  constexpr size_t kRows = 4096;
  constexpr size_t kPageBytes = kRows * 16 + kCacheLineBytes;
  constexpr uint64_t kStray = uint64_t{1} << 40;
  Ids ids = IdRange(0, kRows);
  std::shuffle(ids.begin(), ids.end(), std::mt19937(1));
  CheckedTable table({8, 8});
  const auto is_hashed = [&] { return table->bytes() >= RowIndex::MostBytes(kRows) + kPageBytes; };
  for (auto first = ids.begin(); first != ids.end(); first += 64) table.Insert({first, first + 64});
  EXPECT_LE(table->bytes(), kPageBytes + 7 * kRows);

  table.Erase({0});
  table.Insert({kStray});
  EXPECT_TRUE(is_hashed());
  table.Erase({kStray});
  EXPECT_FALSE(is_hashed());

  // A key that comes and goes does not get the index rebuilt each time.
  table.Insert({kStray});
  table.Erase({kStray});
  EXPECT_TRUE(is_hashed());
  table.Check(ids);
}

TEST(TableModel, EqualRowsAreSharedWhateverTheirMemoryHeldBefore) {
  constexpr RowLayout kLayout = {8, 256};
  const Ids ids = IdRange(0, RowFormat(kLayout).rows_per_page + 10);
  Quota memory(SIZE_MAX);
  const auto filled = [&](char litter) {
    for (const auto& page : {AllocateBuffer(kHugePageBytes), AllocateBuffer(kHugePageBytes)}) {
      std::memset(page.get(), litter, kHugePageBytes);
    }
    auto table = std::make_unique<Table>(kLayout, memory);
    table->Insert({CellsOf(ids, kLayout.key_width), CellsOf(ids, kLayout.value_width)});
    return table;
  };
  const auto first = filled(1);
  const auto second = filled(2);
  second->ShareEqualPages(*first);
  EXPECT_EQ(second->unshared_bytes(), second->BytesBesidePages());

  const auto third = filled(3);
  third->Insert({CellsOf({ids.back()}, kLayout.key_width), CellsOf({0}, kLayout.value_width)});
  third->ShareEqualPages(*first);
  EXPECT_EQ(third->unshared_bytes(), third->BytesBesidePages() + kHugePageBytes);
}

TEST(TableModel, RowsOfWholeCacheLinesStartOnOne) {
  for (const size_t rows : {1, 100, 9000}) {
    CheckedTable table({8, 256});
    const Ids ids = IdRange(0, rows, 1000);
    table.Insert(ids);
    size_t aligned = 0;
    table->Visit(CellsOf(ids, 8), 0, rows, [&](size_t, std::span<const char* const> values) {
      for (const char* const value : values) {
        aligned += value != nullptr && reinterpret_cast<uintptr_t>(value) % kCacheLineBytes == 0;
      }
    });
    EXPECT_EQ(aligned, rows);
  }
}

// Keys that are known by their hashes may share one.
TEST(TableModel, AnIndexTellsApartRowsThatShareAWord) {
  constexpr uint64_t kWord = uint64_t{1} << 63;
  RowIndex index = RowIndex(1).Grown(12, kWord);
  for (uint32_t link = 1; link <= 12; ++link) index.Add(kWord, link);
  index.Remove(kWord, 2);
  for (uint32_t link = 1; link <= 12; ++link) {
    EXPECT_EQ(index.Find(kWord, [&](uint32_t other) { return other == link; }),
              link == 2 ? 0 : link);
  }
  uint32_t any = 0;
  index.FindAll({&kWord, 1}, &any);
  EXPECT_NE(any, 0);
}

}  // namespace
}  // namespace tensorops
