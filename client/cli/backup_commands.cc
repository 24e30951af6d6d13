// `backup` and `restore`.

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/util/delimited_message_util.h>

#include <limits>

#include "client/cli/backup_folder.h"
#include "client/cli/commands.h"
#include "client/cli/upload.h"
#include "client/cpp/backups.h"
#include "client/formats/files.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

using client_internal::Backups;
using client_internal::MalformedReply;
using client_internal::Stream;

// Files go by number, so that no name of a map or a pipeline becomes a path.
constexpr char kContentsFile[] = "contents.pb";
std::string DefinitionFile(int number) { return fmt::format("definition-{}.pb", number); }
std::string MapFile(int number) { return fmt::format("map-{}.pb", number); }

int64_t EntriesIn(const v1::BackupContents& contents) {
  int64_t count = 0;
  for (const v1::MapInfo& map : contents.maps()) count += map.size();
  return count;
}

// "2 maps with 7 entries, and 1 pipeline".
std::string ContentsText(const v1::BackupContents& contents) {
  size_t pipelines = 0;
  for (const v1::PipelineHistory& one : contents.pipelines()) {
    if (!one.versions().empty()) ++pipelines;
  }
  return fmt::format("{} with {}, and {}",
                     Counted(static_cast<size_t>(contents.maps_size()), "map", "maps"),
                     Counted(static_cast<size_t>(EntriesIn(contents)), "entry", "entries"),
                     Counted(pipelines, "pipeline", "pipelines"));
}

class ProgressOfAllMaps {
 public:
  explicit ProgressOfAllMaps(const v1::BackupContents& contents) : all_(EntriesIn(contents)) {}

  void Add(int64_t entries) {
    done_ += entries;
    progress_.Update(done_, static_cast<double>(done_) / static_cast<double>(all_));
  }

 private:
  const int64_t all_;
  int64_t done_ = 0;
  Progress progress_;
};

// Writes what the server sends as it comes, so that members that only a newer server knows stay.
class BackupDownload {
 public:
  BackupDownload(const v1::BackupContents& contents, Stream& stream, BackupWriter& files)
      : contents_(contents), stream_(stream), files_(files), progress_(contents) {}

  absl::Status Run() {
    RETURN_IF_ERROR(files_.BeginFile(kContentsFile, "contents"));
    RETURN_IF_ERROR(files_.Write(contents_.SerializeAsString()));
    int definitions = 0;
    for (const v1::PipelineHistory& pipeline : contents_.pipelines()) {
      for (const v1::PipelineHistory::Version& version : pipeline.versions()) {
        RETURN_IF_ERROR(Receive(v1::BackupResponse::kDefinition));
        RETURN_IF_ERROR(files_.BeginFile(DefinitionFile(definitions++),
                                         fmt::format("{} {}", pipeline.name(), version.number())));
        RETURN_IF_ERROR(files_.Write(part_.definition()));
      }
    }
    for (int i = 0; i < contents_.maps_size(); ++i) {
      RETURN_IF_ERROR(files_.BeginFile(MapFile(i), contents_.maps(i).name()));
      RETURN_IF_ERROR(SaveMap(contents_.maps(i)));
    }
    ASSIGN_OR_RETURN(const bool has_more, stream_.Read(part_));
    return has_more ? Unexpected() : absl::OkStatus();
  }

 private:
  static absl::Status Unexpected() {
    return MalformedReply(InvalidArgument("the backup does not follow its list of contents"));
  }

  absl::Status Receive(v1::BackupResponse::PartCase due) {
    ASSIGN_OR_RETURN(const bool received, stream_.Read(part_));
    return received && part_.part_case() == due ? absl::OkStatus() : Unexpected();
  }

  // A map's file has the format of a .pb file from `map export`.
  absl::Status SaveMap(const v1::MapInfo& map) {
    v1::ExportMapResponse message;
    *message.mutable_info() = map;
    message.mutable_info()->mutable_options();
    RETURN_IF_ERROR(Save(message));
    for (int64_t due = map.size(); due > 0;) {
      RETURN_IF_ERROR(Receive(v1::BackupResponse::kEntries));
      const v1::TensorShape& keys = part_.entries().keys().tensor_shape();
      const int64_t count = map.has_spec() && keys.dim_size() > 0 ? keys.dim(0).size() : 1;
      if (count > due) return Unexpected();
      due -= count;
      message.mutable_entries()->Swap(part_.mutable_entries());
      RETURN_IF_ERROR(Save(message));
      progress_.Add(count);
    }
    return absl::OkStatus();
  }

  absl::Status Save(const v1::ExportMapResponse& message) {
    bytes_.clear();
    google::protobuf::io::StringOutputStream output(&bytes_);
    if (!google::protobuf::util::SerializeDelimitedToZeroCopyStream(message, &output)) {
      return absl::InternalError("an entry is too large for a .pb file");
    }
    return files_.Write(bytes_);
  }

  const v1::BackupContents& contents_;
  Stream& stream_;
  BackupWriter& files_;
  ProgressOfAllMaps progress_;
  v1::BackupResponse part_;
  std::string bytes_;
};

// Sends a backup's definitions and entries. Nothing changes on the server before the commit.
class BackupUpload final : private MapSink {
 public:
  BackupUpload(const v1::BackupContents& contents, const BackupReader& files, Stream& stream)
      : contents_(contents), files_(files), stream_(stream), progress_(contents) {}

  absl::Status Run() {
    int definitions = 0;
    for (const v1::PipelineHistory& pipeline : contents_.pipelines()) {
      for (int i = 0; i < pipeline.versions_size(); ++i) {
        ASSIGN_OR_RETURN(Input input, files_.OpenFile(DefinitionFile(definitions++)));
        const absl::StatusOr<std::string_view> bytes = input.ReadRest();
        RETURN_IF_ERROR(WithContext(input.name(), bytes.status()));
        v1::RestoreRequest request;
        request.set_definition(std::string(*bytes));
        RETURN_IF_ERROR(stream_.Write(wire::MessageWriter(request)));
      }
    }
    for (int i = 0; i < contents_.maps_size(); ++i) {
      ASSIGN_OR_RETURN(Input input, files_.OpenFile(MapFile(i)));
      const absl::Status read = kProto.read_map(input, {}, {}, *this);
      RETURN_IF_ERROR(refusal_);
      RETURN_IF_ERROR(WithContext(input.name(), read));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Begin(const std::optional<MapSpec>& spec) override {
    spec_ = spec;
    return absl::OkStatus();
  }

  absl::Status Write(const MapEntries& entries) override {
    return WriteTransferred({entries.keys, entries.values});
  }

  absl::Status WriteTransferred(const TransferredEntries& entries) override {
    progress_.Add(CountEntries(spec_, entries.keys));
    return refusal_ = WriteEntries(stream_, spec_, entries);
  }

  const v1::BackupContents& contents_;
  const BackupReader& files_;
  Stream& stream_;
  ProgressOfAllMaps progress_;
  std::optional<MapSpec> spec_;
  // The server's error, kept apart so that it is not prefixed with the name of the file being read.
  absl::Status refusal_;
};

absl::StatusOr<v1::BackupContents> ReadContents(const BackupReader& files) {
  ASSIGN_OR_RETURN(Input input, files.OpenFile(kContentsFile));
  const absl::StatusOr<std::string_view> bytes = input.ReadRest();
  RETURN_IF_ERROR(WithContext(input.name(), bytes.status()));
  v1::BackupContents contents;
  if (bytes->size() > std::numeric_limits<int>::max() ||
      !contents.ParseFromArray(bytes->data(), static_cast<int>(bytes->size()))) {
    return InvalidArgument("{} is not a backup's list of contents", input.name());
  }
  return contents;
}

struct Backup {
  Command command;
  const Parameter& folder = command.Argument("DIR", "A new or empty folder");

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const std::unique_ptr<BackupWriter> files, BackupWriter::Open(folder.text));
    v1::BackupContents contents;
    ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, Backups::OpenBackup(client, contents));
    RETURN_IF_ERROR(BackupDownload(contents, *stream, *files).Run());
    RETURN_IF_ERROR(files->Commit());
    return Print(fmt::format("Backed up {}\n", ContentsText(contents)));
  }
};

struct Restore {
  Command command;
  const Parameter& folder = command.Argument("DIR", "The folder that `backup` wrote");
  const Parameter& replace =
      command.Flag("--replace", "Take the places of maps and pipelines of the same names");
  const Parameter& dry_run = command.Flag("--dry-run", "Only check the files; needs no server");

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const BackupReader files, BackupReader::Open(folder.text));
    ASSIGN_OR_RETURN(const v1::BackupContents contents, ReadContents(files));
    if (dry_run.given) return Print(fmt::format("Would restore {}\n", ContentsText(contents)));

    ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream,
                     Backups::OpenRestore(client, contents, replace.given));
    RETURN_IF_ERROR(BackupUpload(contents, files, *stream).Run());
    v1::RestoreRequest last;
    last.mutable_commit();
    RETURN_IF_ERROR(stream->WriteLast(wire::MessageWriter(last)));
    RETURN_IF_ERROR(stream->End());
    return Print(fmt::format("Restored {}\n", ContentsText(contents)));
  }
};

}  // namespace

void AddBackupCommands(const Command& root) {
  root.Add<Backup>("backup", {"Save all maps and published pipelines as they are at one moment",
                              "tensorops backup backups/monday"});
  root.Add<Restore>("restore", {"Check a backup, and publish all of it in one step",
                                "tensorops restore backups/monday --dry-run\n"
                                "tensorops restore backups/monday --replace"});
}

}  // namespace tensorops::cli
