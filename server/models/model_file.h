#pragma once

#include <absl/status/statusor.h>

#include <string_view>
#include <utility>

#include "core/base/bytes.h"
#include "core/maps/store.h"

namespace tensorops::server {

constexpr size_t kMostModelBytes = 1024 * kMiB;

// A file without a name, in memory, which a child process can share. Not thread-safe.
class MemoryFile {
 public:
  static absl::StatusOr<MemoryFile> Create();
  // Takes over an open descriptor.
  explicit MemoryFile(int descriptor) : descriptor_(descriptor) {}
  MemoryFile(MemoryFile&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)),
        mapped_(std::exchange(other.mapped_, {})) {}
  MemoryFile& operator=(MemoryFile&&) = delete;
  ~MemoryFile();

  int descriptor() const { return descriptor_; }
  absl::Status Append(std::string_view bytes) const;
  // All of it, as of the first call. The view lasts as long as this object.
  absl::StatusOr<std::string_view> Contents();

 private:
  int descriptor_;
  std::string_view mapped_;
};

// Joins the pieces of a model. INVALID_ARGUMENT unless the map is as OnnxStep in pipeline.proto
// describes, and TOO_LARGE past kMostModelBytes.
absl::StatusOr<MemoryFile> ReadModelFile(const OpContext& context, const Map& map);

}  // namespace tensorops::server
