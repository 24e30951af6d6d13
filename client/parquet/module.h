#pragma once

#include <arrow/type_fwd.h>
#include <parquet/type_fwd.h>

#include <exception>

#include "client/parquet/library.h"
#include "core/base/status.h"

namespace parquet::arrow {
struct SchemaField;
}

// What the module's own files share.
namespace tensorops::pq {

// In a field's metadata: ColumnSpec::recorded.
inline constexpr char kRecordedKey[] = "tensorops.dtype";

// Runs `work`, and turns what Arrow throws into INVALID_ARGUMENT.
template <typename Work>
auto Catching(std::string_view action, Work work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    return InvalidArgument("it cannot be {} as Parquet: {}", action,
                           text.substr(0, text.find('\n')));
  }
}

Field Describe(const parquet::arrow::SchemaField& node, const parquet::SchemaDescriptor& schema);

absl::StatusOr<std::unique_ptr<Reader>> OpenReader(Source source);
absl::StatusOr<std::unique_ptr<Writer>> OpenWriter(std::vector<ColumnSpec> columns, Sink sink);

}  // namespace tensorops::pq
