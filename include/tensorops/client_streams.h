#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "tensorops/map_types.h"
#include "tensorops/table_types.h"

namespace tensorops {

namespace client_internal {
class Stream;
}

// Uploads a map, which no reader sees before Commit. Destroying the stream without a commit changes
// nothing on the server. For one thread at a time.
class ImportStream {
 public:
  ImportStream(ImportStream&&) noexcept;
  ImportStream& operator=(ImportStream&&) noexcept;
  ~ImportStream();

  // Sends a batch of any size, or one entry of an untyped map, and blocks while the server is
  // behind. A refusal may be reported only by a later Write or by Commit; every later call repeats
  // it.
  absl::Status Write(const MapEntries& entries);
  // As Write, for rows that are already in the map's encoding, or that have write times.
  absl::Status WriteTransferred(const TransferredEntries& entries);

  // Publishes the map, and ends the stream.
  absl::StatusOr<MapInfo> Commit();

 private:
  friend class Client;
  ImportStream(std::unique_ptr<client_internal::Stream> stream, std::optional<MapSpec> spec);

  std::unique_ptr<client_internal::Stream> stream_;
  std::optional<MapSpec> spec_;
  int64_t entry_count_ = 0;
};

// As ImportStream, for all the columns of a table.
class TableStream {
 public:
  TableStream(TableStream&&) noexcept;
  TableStream& operator=(TableStream&&) noexcept;
  ~TableStream();

  // Sends any number of rows, with every column. Numbers are converted to the columns' dtypes as a
  // pipeline's inputs are. Lists must be padded already.
  absl::Status Write(const TableRows& rows);
  absl::StatusOr<TableInfo> Commit();

 private:
  friend class Client;
  TableStream(std::unique_ptr<client_internal::Stream> stream, TableSchema schema);

  std::unique_ptr<client_internal::Stream> stream_;
  TableSchema schema_;
  int64_t row_count_ = 0;
};

struct ExportOptions {
  // If the map has an encoding, its rows come as they are stored, and not as floats.
  bool encoded = false;
};

// Downloads a snapshot of a map. Destroying the stream cancels the download. For one thread at a
// time.
class ExportStream {
 public:
  ExportStream(ExportStream&&) noexcept;
  ExportStream& operator=(ExportStream&&) noexcept;
  ~ExportStream();

  const MapInfo& info() const { return info_; }

  // The next batch, or one entry of an untyped map. Gives nothing only once all info().size
  // entries have come: a stream that is cut short is an error.
  absl::StatusOr<std::optional<MapEntries>> Next();
  // As Next, but with write times, and with encoded rows if ExportOptions asked for them.
  absl::StatusOr<std::optional<TransferredEntries>> NextTransferred();

 private:
  friend class Client;
  ExportStream(std::unique_ptr<client_internal::Stream> stream, MapInfo info);

  std::unique_ptr<client_internal::Stream> stream_;
  MapInfo info_;
  int64_t entry_count_ = 0;
};

}  // namespace tensorops
