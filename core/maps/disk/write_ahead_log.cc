#include "core/maps/disk/write_ahead_log.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/disk/files.h"

namespace tensorops::disk {
namespace {

namespace fs = std::filesystem;

// A log is blocks of fragments. Each has a checksum (4 bytes), a length (2) and a type (1), and the
// end of a block that is too short for those is padding.
constexpr size_t kBlockBytes = 32 * kKiB;
constexpr size_t kHeaderBytes = 7;
enum FragmentType : uint8_t { kWhole = 1, kFirst = 2, kMiddle = 3, kLast = 4 };
// A batch starts with a sequence number (8 bytes) and a count (4).
constexpr size_t kBatchHeaderBytes = 12;

// CRC-32C, masked as RocksDB stores it. Its own function is not public.
uint32_t Checksum(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82f63b78 : 0);
      table[byte] = crc;
    }
    return table;
  }();
  uint32_t crc = UINT32_MAX;
  for (const char byte : bytes) crc = (crc >> 8) ^ kTable[static_cast<uint8_t>(crc ^ byte)];
  return std::rotr(~crc, 15) + 0xa282ead8;
}

struct Fragment {
  uint8_t type;
  std::string_view payload;
};

std::optional<Fragment> FragmentAtStartOf(std::string_view rest_of_block) {
  ByteReader reader(rest_of_block);
  const auto checksum = reader.Read<uint32_t>();
  const auto length = reader.Read<uint16_t>();
  const Fragment fragment{reader.Read<uint8_t>(), reader.Take(length)};
  if (!reader.ok() || fragment.type < kWhole || fragment.type > kLast) return std::nullopt;
  if (Checksum(rest_of_block.substr(kHeaderBytes - 1, 1 + length)) != checksum) return std::nullopt;
  return fragment;
}

}  // namespace

uint64_t LoggedBatch::first_sequence() const { return LoadUnaligned<uint64_t>(bytes.data()); }

uint64_t LoggedBatch::next_sequence() const {
  return first_sequence() + LoadUnaligned<uint32_t>(bytes.data() + sizeof(uint64_t));
}

LogContents ParseLog(std::string_view bytes) {
  LogContents log;
  std::optional<LoggedBatch> unfinished;
  size_t offset = 0;
  const auto note_damage = [&] {
    if (!log.bad_offset) log.bad_offset = unfinished ? unfinished->offset : offset;
    unfinished.reset();
  };
  while (offset < bytes.size()) {
    const size_t rest_of_block = kBlockBytes - offset % kBlockBytes;
    if (rest_of_block < kHeaderBytes) {
      offset += rest_of_block;
      continue;
    }
    const std::optional<Fragment> fragment = FragmentAtStartOf(bytes.substr(offset, rest_of_block));
    if (!fragment) {
      note_damage();
      ++offset;
      continue;
    }
    const bool starts = fragment->type == kWhole || fragment->type == kFirst;
    if (starts == unfinished.has_value()) note_damage();
    if (starts) unfinished = LoggedBatch{offset, ""};
    if (unfinished) unfinished->bytes.append(fragment->payload);
    if (unfinished && (fragment->type == kWhole || fragment->type == kLast)) {
      if (unfinished->bytes.size() < kBatchHeaderBytes) {
        note_damage();
      } else {
        log.batches.push_back(*std::exchange(unfinished, std::nullopt));
      }
    }
    offset += kHeaderBytes + fragment->payload.size();
  }
  if (unfinished) note_damage();
  return log;
}

absl::StatusOr<LogContents> ReadLog(const fs::path& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadWhole(path));
  return ParseLog(bytes);
}

absl::StatusOr<TornEnd> FindTornEnd(const fs::path& database, uint64_t first_log) {
  TornEnd end;
  for (const auto& [number, path] : NumberedFiles(database, ".log")) {
    if (number < first_log) continue;
    ASSIGN_OR_RETURN(const LogContents log, ReadLog(path));
    std::optional<size_t> cut = end.parts.empty() ? log.bad_offset : 0;
    for (const LoggedBatch& batch : log.batches) {
      // An older log can lose its end at a batch's edge, while a newer one reaches the disk.
      const bool after_gap = end.next_sequence != 0 && batch.first_sequence() > end.next_sequence;
      if (after_gap) cut = std::min(cut.value_or(batch.offset), batch.offset);
      if (cut && batch.offset >= *cut) {
        ++end.stranded_batches;
      } else {
        end.next_sequence = batch.next_sequence();
      }
    }
    if (cut && (log.bad_offset || !log.batches.empty())) end.parts.push_back({path, *cut});
  }
  return end;
}

absl::Status KeepAside(const TornEnd& end, const fs::path& directory) {
  std::error_code ignored;  // Writing into it will fail, with the cause.
  fs::create_directory(directory, ignored);
  for (const auto& [log, offset] : end.parts) {
    ASSIGN_OR_RETURN(const std::string bytes, ReadWhole(log));
    RETURN_IF_ERROR(WriteSynced(directory / fmt::format("{}.{}", log.filename().string(), offset),
                                std::string_view(bytes).substr(std::min(offset, bytes.size()))));
  }
  return Sync(directory.parent_path());
}

absl::Status CutOff(const TornEnd& end, const fs::path& database) {
  // The damage goes last, so that a crash on the way cannot join what lay on either side of it.
  for (auto part = end.parts.rbegin(); part != end.parts.rend(); ++part) {
    if (truncate(part->log.c_str(), static_cast<off_t>(part->offset)) != 0) {
      return FileError("cut", part->log);
    }
    RETURN_IF_ERROR(Sync(part->log));
  }
  for (const auto& [number, path] : NumberedFiles(database, ".log")) RETURN_IF_ERROR(Sync(path));
  return absl::OkStatus();
}

}  // namespace tensorops::disk
