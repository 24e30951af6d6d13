#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/base/memory.h"

namespace tensorops {

// An index from 64-bit words to links. A link is a row number plus one, so zero means none.
//
// It has one of two forms, whichever is smaller when it is built. While the words are dense, it is
// an array of links by word, which is not even read if each word is its own row number. Otherwise
// it is a hash table of one-line buckets that hold the words, so an answer costs one cache miss.
// Several rows may have one word only if its top bit is set. Not thread-safe.
class RowIndex {
 public:
  static constexpr size_t kMaxRows = 2'000'000'000;
  // The most words for one FindAll.
  static constexpr size_t kBatch = 1024;

  // The seed keeps any set of words from being slow, by design or by accident.
  explicit RowIndex(uint64_t seed) : RowIndex(seed, FormFor(0, 0)) {}

  size_t bytes() const { return memory_.size(); }
  bool is_hashed() const { return form_.buckets != 0; }

  // The link of the row with this word that satisfies `matches`.
  template <typename Matches>
  uint32_t Find(uint64_t word, Matches matches) const;
  // The link of each word. For one that several rows share, it is any number but zero.
  void FindAll(std::span<const uint64_t> words, uint32_t* links) const;
  // For a word that the index has.
  void Prefetch(uint64_t word) const {
    __builtin_prefetch(is_hashed() ? static_cast<void*>(buckets() + Home(word)) : array() + word);
  }
  // Whether each word is its row's number, so that no link needs to be found.
  bool is_identity() const { return !is_hashed() && misplaced_ == 0; }

  // Whether the index can grow to `rows`, with no new word above `largest`.
  bool HasCapacity(size_t rows, uint64_t largest) const;
  // The index must have space, and lack the link.
  void Add(uint64_t word, uint32_t link);
  // The index must have the link.
  void Remove(uint64_t word, uint32_t link);

  RowIndex Copy() const { return Rebuilt(form_); }
  // A copy with that space, of at most MostBytes(rows).
  RowIndex Grown(size_t rows, uint64_t largest) const;
  static size_t MostBytes(size_t rows);
  // A smaller copy, if one is worth making. Lookups may run meanwhile.
  std::optional<RowIndex> Shrunk();

 private:
  struct Bucket {
    static constexpr size_t kSlots = 5;

    // As FindAll, within this bucket. Which slot it is cannot be predicted, hence no branches.
    uint32_t Match(uint64_t word) const;

    std::array<uint64_t, kSlots> words;
    // Zero in a free slot.
    std::array<uint32_t, kSlots> links;
    // How many rows lie further on because this bucket was full. A search ends where none do.
    uint32_t passed;
  };
  static_assert(sizeof(Bucket) == kCacheLineBytes);

  // One of the two is zero.
  struct Form {
    size_t buckets = 0;
    // The array has a link for each word below this, and then a zero that stands for all others.
    size_t words = 0;

    size_t bytes() const;
  };

  RowIndex(uint64_t seed, Form form);
  static size_t BucketsFor(size_t rows);
  static Form FormFor(size_t rows, uint64_t largest);
  RowIndex Rebuilt(Form form) const;
  template <typename Visitor>
  void ForEach(Visitor visit) const;
  void FindAllHashed(std::span<const uint64_t> words, uint32_t* links) const;

  uint32_t* array() const { return reinterpret_cast<uint32_t*>(memory_.data()); }
  Bucket* buckets() const { return reinterpret_cast<Bucket*>(memory_.data()); }
  size_t Home(uint64_t word) const;
  size_t After(size_t bucket) const { return bucket + 1 == form_.buckets ? 0 : bucket + 1; }

  uint64_t seed_;
  Form form_;
  Pages memory_;
  size_t rows_ = 0;
  // The rows whose number is not their word.
  size_t misplaced_ = 0;

  // No word is above this. Once it has been removed, finding the next takes a pass over the index,
  // which must be earned by as many changes as there are rows. So a key that comes and goes cannot
  // make the index change its form each time.
  uint64_t largest_ = 0;
  bool largest_removed_ = false;
  size_t changes_ = 0;
};

// A home rises with the hash whatever the size, so a rebuild reads and writes in order.
inline size_t RowIndex::Home(uint64_t word) const {
  const auto folded_product = [](uint64_t left, uint64_t right) {
    const __uint128_t product = static_cast<__uint128_t>(left) * right;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  };
  const uint64_t mixed = folded_product(word ^ seed_, 0x9e3779b97f4a7c15);
  return static_cast<uint32_t>(folded_product(mixed, 0xd6e8feb86659fd93)) * form_.buckets >> 32;
}

template <typename Matches>
uint32_t RowIndex::Find(uint64_t word, Matches matches) const {
  if (!is_hashed()) return word < form_.words ? array()[word] : 0;
  // After many removals, every bucket of a small index may have been passed.
  for (size_t at = Home(word), left = form_.buckets; left != 0; at = After(at), --left) {
    const Bucket& bucket = buckets()[at];
    for (size_t slot = 0; slot < Bucket::kSlots; ++slot) {
      const uint32_t link = bucket.links[slot];
      if (bucket.words[slot] == word && link != 0 && matches(link)) return link;
    }
    if (bucket.passed == 0) break;
  }
  return 0;
}

}  // namespace tensorops
