#include "client/cpp/backups.h"

#include <utility>

#include "core/base/status.h"

namespace tensorops::client_internal {
namespace {

constexpr Method kBackup{"/tensorops.v1.BackupService/Backup", Effect::kRead};
constexpr Method kRestore{"/tensorops.v1.BackupService/Restore", Effect::kWrite};

static_assert(int{v1::RestoreRequest::kEntriesFieldNumber} ==
              int{v1::ImportMapRequest::kEntriesFieldNumber});

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> Backups::OpenBackup(const Client& client,
                                                            v1::BackupContents& contents) {
  return OpenWithRetries(Routes::Of(client), [&]() -> absl::StatusOr<std::unique_ptr<Stream>> {
    ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, OpenStream(Routes::Of(client), kBackup));
    RETURN_IF_ERROR(stream->WriteLast({}));
    v1::BackupResponse first;
    RETURN_IF_ERROR(stream->Read(first).status());
    if (!first.has_contents()) return MalformedReply(InvalidArgument("contents is missing"));
    contents = std::move(*first.mutable_contents());
    return stream;
  });
}

absl::StatusOr<std::unique_ptr<Stream>> Backups::OpenRestore(const Client& client,
                                                             const v1::BackupContents& contents,
                                                             bool replace) {
  v1::RestoreRequest request;
  *request.mutable_header()->mutable_contents() = contents;
  request.mutable_header()->set_replace(replace);
  const wire::MessageWriter first(request);
  return OpenWithRetries(Routes::Of(client), [&]() -> absl::StatusOr<std::unique_ptr<Stream>> {
    ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, OpenStream(Routes::Of(client), kRestore));
    RETURN_IF_ERROR(stream->Write(first));
    return stream;
  });
}

}  // namespace tensorops::client_internal
