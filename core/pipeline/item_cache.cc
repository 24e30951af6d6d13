#include "core/pipeline/item_cache.h"

#include <algorithm>
#include <cstring>

#include "core/cpu/row_prefetch.h"

namespace tensorops {
namespace {

// The index has a slot for each 256 bytes. Narrower rows run out of slots before the ring is full.
constexpr size_t kBytesPerBucket = 2 * kKiB;
// A cache that one call could flush is of no use.
constexpr size_t kFewestEntries = 16;
constexpr size_t kMostBytesAhead = 32 * kMiB;

uint32_t TagOf(const ItemCache::Digest& digest) { return static_cast<uint32_t>(digest[1]) | 1; }

size_t LinesFor(size_t width) {
  return DivideRoundingUp(sizeof(ItemCache::Digest) + width, kCacheLineBytes);
}

template <typename Byte>
size_t WidthOf(std::span<const ItemCache::Part<Byte>> parts) {
  size_t width = 0;
  for (const auto& part : parts) width += part.width;
  return width;
}

}  // namespace

ItemCache::ItemCache(size_t bytes)
    : buckets_(bytes / kBytesPerBucket),
      lines_(buckets_ * (kBytesPerBucket - sizeof(Bucket)) / kCacheLineBytes),
      index_(buckets_ * sizeof(Bucket)),
      ring_(lines_ * kCacheLineBytes) {
  index_.UseSmallPages();
}

bool ItemCache::Takes(size_t width) const { return LinesFor(width) <= lines_ / kFewestEntries; }

ItemCache::Bucket& ItemCache::BucketOf(const Digest& digest) const {
  return reinterpret_cast<Bucket*>(index_.data())[(digest[0] >> 32) * buckets_ >> 32];
}

const char* ItemCache::EntryOf(const Digest& digest) const {
  const Bucket& bucket = BucketOf(digest);
  const auto* const slot = std::ranges::find(bucket, TagOf(digest), &Slot::tag);
  return slot == bucket.end() ? nullptr : ring_.data() + slot->line * kCacheLineBytes;
}

void ItemCache::Find(std::span<const Digest> digests, std::span<const Part<char>> parts,
                     bool* found) const {
  std::fill_n(found, digests.size(), false);
  if (!Takes(WidthOf(parts))) return;
  std::array<const char*, 64> entries;
  for (size_t first = 0; first < digests.size(); first += entries.size()) {
    const auto batch = digests.subspan(first, std::min(entries.size(), digests.size() - first));
    for (const Digest& digest : batch) __builtin_prefetch(&BucketOf(digest));
    const ReaderLock lock(mutex_);
    std::ranges::transform(batch, entries.begin(), [&](const Digest& one) { return EntryOf(one); });
    const cpu::RowPrefetcher prefetcher({entries.data(), batch.size()},
                                        LinesFor(WidthOf(parts)) * kCacheLineBytes);
    for (size_t i = 0; i < batch.size(); ++i) {
      prefetcher.AheadOf(i);
      if (entries[i] == nullptr || LoadUnaligned<Digest>(entries[i]) != batch[i]) continue;
      found[first + i] = true;
      for (const char* next = entries[i] + sizeof(Digest); const Part<char>& part : parts) {
        std::copy_n(next, part.width, part.rows + (first + i) * part.width);
        next += part.width;
      }
    }
  }
}

void ItemCache::Insert(std::span<const Digest> digests, std::span<const Part<const char>> parts) {
  if (!Takes(WidthOf(parts))) return;
  const size_t lines = LinesFor(WidthOf(parts));
  // Readers wait for no more than this.
  const size_t grain = DivideRoundingUp(256 * kKiB, lines * kCacheLineBytes);
  for (size_t first = 0; first < digests.size(); first += grain) {
    const auto batch = digests.subspan(first, std::min(grain, digests.size() - first));
    for (const Digest& digest : batch) __builtin_prefetch(&BucketOf(digest));
    const Lock lock(mutex_);
    for (size_t row = first; const Digest& digest : batch) {
      if (next_line_ + lines > lines_) next_line_ = 0;
      char* const entry = ring_.data() + next_line_ * kCacheLineBytes;
      std::memcpy(entry, digest.data(), sizeof(Digest));
      char* next = entry + sizeof(Digest);
      for (const Part<const char>& part : parts) {
        next = std::copy_n(part.rows + row * part.width, part.width, next);
      }
      std::fill(next, entry + lines * kCacheLineBytes, 0);

      // The digest's own slot, or else a free one, or else that of the oldest row.
      const auto claim = [&, here = next_line_](const Slot& slot) {
        if (slot.tag == TagOf(digest)) return lines_ + 1;
        if (slot.tag == 0) return lines_;
        return here > slot.line ? here - slot.line - 1 : here + lines_ - slot.line - 1;
      };
      *std::ranges::max_element(BucketOf(digest), {}, claim) = {TagOf(digest),
                                                                static_cast<uint32_t>(next_line_)};
      next_line_ += lines;
      ++row;
    }
    filled_lines_ = std::max<size_t>(filled_lines_, next_line_);
    PopulateAhead();
  }
}

// Clearing a huge page can take longer than a call does.
void ItemCache::PopulateAhead() {
  const size_t wanted = std::min(ring_.size(), bytes() + std::min(bytes(), kMostBytesAhead));
  for (; populated_bytes_ < wanted; populated_bytes_ += kHugePageBytes) {
    populator_.Submit(
        [this, offset = populated_bytes_] { ring_.Populate(offset, kHugePageBytes); });
  }
}

}  // namespace tensorops
