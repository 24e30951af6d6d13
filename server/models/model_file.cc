#include "server/models/model_file.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/base/status.h"
#include "core/maps/map_ops.h"
#include "core/runtime/thread_pool.h"

namespace tensorops::server {
namespace {

absl::Status MemoryFileError(std::string_view action) {
  return Error(Reason::kOverloaded, "cannot {} a file in memory: {}", action,
               std::generic_category().message(errno));
}

}  // namespace

absl::StatusOr<MemoryFile> MemoryFile::Create() {
  const int descriptor = memfd_create("tensorops-model", MFD_CLOEXEC);
  if (descriptor < 0) return MemoryFileError("create");
  return MemoryFile(descriptor);
}

MemoryFile::~MemoryFile() {
  if (!mapped_.empty()) munmap(const_cast<char*>(mapped_.data()), mapped_.size());
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status MemoryFile::Append(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written < 0) return MemoryFileError("write");
    bytes.remove_prefix(static_cast<size_t>(written));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string_view> MemoryFile::Contents() {
  struct stat info = {};
  if (fstat(descriptor_, &info) != 0) return MemoryFileError("read");
  const auto size = static_cast<size_t>(info.st_size);
  if (size == 0 || !mapped_.empty()) return mapped_;
  const void* const data = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor_, 0);
  if (data == MAP_FAILED) return MemoryFileError("map");
  mapped_ = {static_cast<const char*>(data), size};
  return mapped_;
}

absl::StatusOr<MemoryFile> ReadModelFile(const OpContext& context, const Map& map) {
  if (map.spec() != MapSpec{{DType::kInt64}, {DType::kString}} || !map.record().options.read_only) {
    return InvalidArgument("its map needs to be read_only, from DT_INT64 [] to DT_STRING []");
  }
  ASSIGN_OR_RETURN(const MapInfo info, map.Describe(context));
  ASSIGN_OR_RETURN(MemoryFile file, MemoryFile::Create());
  size_t bytes = 0;
  for (int64_t key = 0; key < info.size; ++key) {
    RETURN_IF_ERROR(context.CheckWanted());
    OpContext lookup = context;
    LookupCounts counts;
    const absl::StatusOr<Tensor> piece =
        LookupOne(lookup, map, Tensor::Scalar(key), DType::kString, counts);
    if (counts.misses != 0) {
      return InvalidArgument("its map has {} pieces, but none with the key {}", info.size, key);
    }
    RETURN_IF_ERROR(piece.status());
    const std::string_view text = piece->values<std::string_view>()[0];
    bytes += text.size();
    if (bytes > kMostModelBytes) {
      return Error(Reason::kTooLarge, "it has more than {} bytes; put its large tables in maps",
                   kMostModelBytes);
    }
    RETURN_IF_ERROR(file.Append(text));
    ThreadPool::GiveWay();
  }
  return file;
}

}  // namespace tensorops::server
