#include "core/maps/table/row_index.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/runtime/thread_pool.h"

namespace tensorops {
namespace {

// Three quarters of the slots.
size_t RowsThatFit(size_t buckets) { return buckets * 15 / 4; }

}  // namespace

inline uint32_t RowIndex::Bucket::Match(uint64_t word) const {
  // Every processor can compare 32-bit lanes, so this needs no choice of instruction set.
  using Lanes = int32_t __attribute__((vector_size(16)));
  const auto load = [](const void* bytes) {
    Lanes lanes;
    std::memcpy(&lanes, bytes, sizeof lanes);
    return lanes;
  };
  const auto low = static_cast<int32_t>(word);
  const auto high = static_cast<int32_t>(word >> 32);
  const Lanes left = load(words.data()) == Lanes{low, high, low, high};
  const Lanes right = load(&words[2]) == Lanes{low, high, low, high};
  Lanes found = __builtin_shufflevector(left, right, 0, 2, 4, 6) &
                __builtin_shufflevector(left, right, 1, 3, 5, 7) & load(links.data());
  found |= __builtin_shufflevector(found, found, 2, 3, 0, 1);
  found |= __builtin_shufflevector(found, found, 1, 0, 3, 2);
  return static_cast<uint32_t>(found[0]) | (links[4] & -static_cast<uint32_t>(words[4] == word));
}

size_t RowIndex::Form::bytes() const {
  return buckets != 0 ? buckets * sizeof(Bucket) : (words + 1) * sizeof(uint32_t);
}

RowIndex::RowIndex(uint64_t seed, Form form) : seed_(seed), form_(form), memory_(form.bytes()) {
  // Takes the page faults here, where no reader is waiting.
  for (size_t at = 0; at < memory_.size(); at += 4 * kKiB) {
    static_cast<volatile char*>(memory_.data())[at] = 0;
    if (at % kHugePageBytes == kHugePageBytes / 2) ThreadPool::GiveWay();
  }
}

// Steps of 1.4 come to between 17 and 24 bytes a row.
size_t RowIndex::BucketsFor(size_t rows) {
  constexpr size_t kHugePage = kHugePageBytes / sizeof(Bucket);
  size_t buckets = 4;
  while (rows > RowsThatFit(buckets)) {
    buckets += buckets * 2 / 5;
    // An index just too small for a huge page would cost each lookup a page walk as well.
    if (buckets > kHugePage / 2) buckets = std::max(buckets, kHugePage);
  }
  return buckets;
}

size_t RowIndex::MostBytes(size_t rows) { return BucketsFor(rows) * sizeof(Bucket); }

// The array has half as many words again to grow into. A bucket is as large as 16 of them, so it
// wins once about a third of the words are in use.
RowIndex::Form RowIndex::FormFor(size_t rows, uint64_t largest) {
  const size_t buckets = BucketsFor(rows);
  if (largest >= buckets * 10) return {.buckets = buckets};
  return {.words = std::max<size_t>(15, (largest + 1) * 3 / 2)};
}

void RowIndex::FindAll(std::span<const uint64_t> words, uint32_t* links) const {
  if (is_hashed()) {
    FindAllHashed(words, links);
  } else if (is_identity()) {
    const size_t rows = rows_;
    for (const uint64_t word : words) *links++ = word < rows ? static_cast<uint32_t>(word) + 1 : 0;
  } else {
    const uint32_t* const by_word = array();
    const uint64_t beyond = form_.words;
    for (const uint64_t word : words) __builtin_prefetch(by_word + std::min(word, beyond));
    for (const uint64_t word : words) *links++ = by_word[std::min(word, beyond)];
  }
}

void RowIndex::FindAllHashed(std::span<const uint64_t> words, uint32_t* links) const {
  const Bucket* const all = buckets();
  // The words that may lie past their home wait until the next bucket has had time to arrive.
  std::array<uint16_t, kBatch> unsure;
  size_t unsure_count = 0;
  std::array<const Bucket*, kBatch> homes;
  const auto ask = [&](size_t i) __attribute__((always_inline)) {
    __builtin_prefetch(homes[i] = all + Home(words[i]));
  };
  const auto probe = [&](size_t i) __attribute__((always_inline)) {
    const Bucket* const bucket = homes[i];
    const uint32_t link = links[i] = bucket->Match(words[i]);
    const size_t goes_on =
        static_cast<size_t>(link == 0) & static_cast<size_t>(bucket->passed != 0);
    __builtin_prefetch(bucket + goes_on);
    unsure[unsure_count] = static_cast<uint16_t>(i);
    unsure_count += goes_on;
  };
  constexpr size_t kLead = 128;
  for (size_t i = 0; i < std::min(kLead, words.size()); ++i) ask(i);
  for (size_t i = 0; i < words.size(); ++i) {
    if (i + kLead < words.size()) ask(i + kLead);
    probe(i);
  }
  // Each round takes all of them one bucket on, so that they wait for memory together.
  for (size_t left = form_.buckets; left != 0 && unsure_count != 0; --left) {
    for (const size_t i : std::span(unsure).first(std::exchange(unsure_count, 0))) {
      homes[i] = all + After(static_cast<size_t>(homes[i] - all));
      probe(i);
    }
  }
}

bool RowIndex::HasCapacity(size_t rows, uint64_t largest) const {
  return is_hashed() ? rows <= RowsThatFit(form_.buckets) : largest < form_.words;
}

void RowIndex::Add(uint64_t word, uint32_t link) {
  ++rows_;
  ++changes_;
  misplaced_ += word != link - 1;
  if (word >= largest_) {
    largest_ = word;
    largest_removed_ = false;
  }
  if (!is_hashed()) {
    array()[word] = link;
    return;
  }
  for (size_t at = Home(word);; at = After(at)) {
    Bucket& bucket = buckets()[at];
    // Removals leave gaps anywhere, so this counts the slots before the first, without branches.
    size_t slot = 0;
    for (size_t taken = 1; const uint32_t other : bucket.links) slot += taken &= other != 0;
    if (slot < Bucket::kSlots) {
      bucket.words[slot] = word;
      bucket.links[slot] = link;
      return;
    }
    ++bucket.passed;
  }
}

void RowIndex::Remove(uint64_t word, uint32_t link) {
  --rows_;
  ++changes_;
  misplaced_ -= word != link - 1;
  largest_removed_ |= word == largest_;
  if (!is_hashed()) {
    array()[word] = 0;
    return;
  }
  for (size_t at = Home(word);; at = After(at)) {
    Bucket& bucket = buckets()[at];
    for (uint32_t& other : bucket.links) {
      if (other != link) continue;
      other = 0;
      return;
    }
    --bucket.passed;
  }
}

template <typename Visitor>
void RowIndex::ForEach(Visitor visit) const {
  for (size_t word = 0; word < form_.words; ++word) {
    if (word % 16384 == 16383) ThreadPool::GiveWay();
    if (array()[word] != 0) visit(word, array()[word]);
  }
  for (size_t at = 0; at < form_.buckets; ++at) {
    if (at % 4096 == 4095) ThreadPool::GiveWay();
    const Bucket& bucket = buckets()[at];
    for (size_t slot = 0; slot < Bucket::kSlots; ++slot) {
      if (bucket.links[slot] != 0) visit(bucket.words[slot], bucket.links[slot]);
    }
  }
}

RowIndex RowIndex::Rebuilt(Form form) const {
  RowIndex rebuilt(seed_, form);
  ForEach([&](uint64_t word, uint32_t link) { rebuilt.Add(word, link); });
  rebuilt.largest_ = largest_;
  rebuilt.largest_removed_ = largest_removed_;
  rebuilt.changes_ = changes_;
  return rebuilt;
}

RowIndex RowIndex::Grown(size_t rows, uint64_t largest) const {
  return Rebuilt(FormFor(rows, std::max(largest, largest_)));
}

std::optional<RowIndex> RowIndex::Shrunk() {
  if (largest_removed_ && changes_ >= rows_) {
    largest_ = 0;
    ForEach([&](uint64_t word, uint32_t) { largest_ = std::max(largest_, word); });
    largest_removed_ = false;
    changes_ = 0;
  }
  // The margin keeps a table that hovers around one size from being rebuilt again and again.
  const Form has_space = FormFor(2 * rows_, largest_);
  if (has_space.bytes() >= bytes()) return std::nullopt;
  return Rebuilt(has_space);
}

}  // namespace tensorops
