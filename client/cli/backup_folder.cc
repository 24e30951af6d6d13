#include "client/cli/backup_folder.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "client/cli/outputs.h"
#include "client/io/text.h"
#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

namespace fs = std::filesystem;

constexpr char kBackupManifest[] = "MANIFEST";
constexpr std::string_view kBackupHeading = "tensorops backup ";
constexpr std::string_view kBackupEnding = "end ";
constexpr int kBackupFormat = 1;
constexpr size_t kMostBackupManifestBytes = 64 * kMiB;

absl::Status SyncPath(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // Some file systems cannot sync a folder.
  const bool synced = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);
  absl::Status status = synced ? absl::OkStatus() : FileError("sync", path.string());
  if (descriptor >= 0) close(descriptor);
  return status;
}

// The lines between the heading and the ending, if the ending has the digest of all before it.
absl::StatusOr<std::string_view> ManifestBody(std::string_view text) {
  const absl::Status damaged = InvalidArgument("it is cut short or damaged");
  const size_t body = text.find('\n') + 1;
  int format = 0;
  if (body == 0 || !text.starts_with(kBackupHeading) ||
      !absl::SimpleAtoi(std::string(text.substr(0, body).substr(kBackupHeading.size())), &format)) {
    return damaged;
  }
  if (format != kBackupFormat) {
    return InvalidArgument("it has format {}, but this release reads {}; upgrade it", format,
                           kBackupFormat);
  }
  if (text[body - 2] == '\r') {
    return InvalidArgument("its line ends were changed; copy the backup as binary files");
  }
  const size_t ending = text.rfind('\n', text.size() - 2) + 1;
  ASSIGN_OR_RETURN(const std::string digest, DigestOf(text.substr(0, ending)));
  if (ending < body || text.substr(ending) != fmt::format("{}{}\n", kBackupEnding, digest)) {
    return damaged;
  }
  return text.substr(body, ending - body);
}

}  // namespace

absl::StatusOr<std::unique_ptr<BackupWriter>> BackupWriter::Open(const std::string& folder) {
  std::unique_ptr<BackupWriter> writer(new BackupWriter(folder));
  // A backup has every row, so its folder and files are their owner's alone.
  umask(S_IRWXG | S_IRWXO);
  std::error_code error;
  writer->made_folder_ = fs::create_directories(folder, error);
  const bool empty = !error && fs::is_empty(folder, error);
  if (error) return InvalidArgument("cannot write to {}: {}", Quoted(folder), error.message());
  if (empty) {
    // This fails for another user's folder, such as a mounted volume. The files are still private.
    fs::permissions(folder, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove,
                    error);
    return writer;
  }
  return InvalidArgument("{} {}; give a new or empty folder", folder,
                         fs::exists(writer->folder_ / kBackupManifest, error)
                             ? "has a backup already"
                             : "is not empty");
}

BackupWriter::~BackupWriter() {
  file_.reset();
  std::error_code ignored;
  for (const fs::path& path : made_files_) fs::remove(path, ignored);
  if (made_folder_) fs::remove(folder_, ignored);
}

absl::Status BackupWriter::BeginFile(const std::string& name, std::string_view remark) {
  RETURN_IF_ERROR(EndFile());
  ASSIGN_OR_RETURN(Digester digester, Digester::Create());
  const fs::path path = folder_ / name;
  // Of two backups that found the folder empty, only one can create the first file.
  std::FILE* const stream = std::fopen(path.c_str(), "wbxe");
  if (stream == nullptr) return FileError("create", path.string());
  made_files_.push_back(path);
  file_ = OpenFile{{stream, std::fclose}, std::move(digester), Printable(remark)};
  return absl::OkStatus();
}

absl::Status BackupWriter::Write(std::string_view bytes) {
  file_->digester.Add(bytes);
  file_->size += bytes.size();
  if (bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file_->stream.get()) == 1) {
    return absl::OkStatus();
  }
  return FileError("write", made_files_.back().string());
}

absl::Status BackupWriter::EndFile() {
  if (!file_) return absl::OkStatus();
  if (std::fclose(file_->stream.release()) != 0) {
    return FileError("write", made_files_.back().string());
  }
  manifest_lines_ += fmt::format("{} {} {} {}\n", file_->digester.Finish(), file_->size,
                                 made_files_.back().filename().string(), file_->remark);
  file_.reset();
  return absl::OkStatus();
}

absl::Status BackupWriter::Commit() {
  RETURN_IF_ERROR(EndFile());
  // Files are synced here and not as each ends, so that the server does not wait for the disk.
  for (const fs::path& path : made_files_) RETURN_IF_ERROR(SyncPath(path));
  RETURN_IF_ERROR(SyncPath(folder_));
  const std::string text = fmt::format("{}{}\n{}", kBackupHeading, kBackupFormat, manifest_lines_);
  ASSIGN_OR_RETURN(const std::string digest, DigestOf(text));
  ASSIGN_OR_RETURN(const std::unique_ptr<Output> manifest, Output::Open(folder_ / kBackupManifest));
  RETURN_IF_ERROR(manifest->Write(fmt::format("{}{}{}\n", text, kBackupEnding, digest)));
  RETURN_IF_ERROR(manifest->Commit());
  made_files_.clear();
  const bool is_new = std::exchange(made_folder_, false);
  RETURN_IF_ERROR(SyncPath(folder_));
  return is_new ? SyncPath(folder_ / "..") : absl::OkStatus();
}

absl::StatusOr<BackupReader> BackupReader::Open(const std::string& folder) {
  BackupReader reader(folder);
  const std::string path = reader.folder_ / kBackupManifest;
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    return InvalidArgument("cannot read {}: {}", Quoted(folder),
                           error ? error.message() : "a backup is a folder");
  }
  if (!fs::exists(path, error) && !error) {
    return InvalidArgument("{} has no {}: it is no backup, or one that was cut off", folder,
                           kBackupManifest);
  }
  ASSIGN_OR_RETURN(Input input, Input::Open(path));
  const absl::StatusOr<std::string_view> text = input.Read(kMostBackupManifestBytes);
  RETURN_IF_ERROR(WithContext(path, text.ok() ? reader.ParseManifest(*text) : text.status()));
  RETURN_IF_ERROR(reader.VerifyFiles());
  return reader;
}

absl::Status BackupReader::ParseManifest(std::string_view text) {
  ASSIGN_OR_RETURN(const std::string_view body, ManifestBody(text));
  const std::vector<std::string> lines = absl::StrSplit(std::string(body), '\n', absl::SkipEmpty());
  for (const std::string& line : lines) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ');
    uint64_t size = 0;
    // The name becomes part of a path.
    if (words.size() < 3 || !absl::SimpleAtoi(words[1], &size) || !words[2].ends_with(".pb") ||
        words[2].find('/') != std::string::npos) {
      return InvalidArgument("its line {} is not a digest, a size and a file's name", Quoted(line));
    }
    files_[words[2]] = {words[0], size};
  }
  return absl::OkStatus();
}

absl::Status BackupReader::VerifyFiles() const {
  uint64_t all_bytes = 0;
  for (const auto& [name, file] : files_) {
    const std::string path = folder_ / name;
    std::error_code error;
    const uint64_t size = fs::file_size(path, error);
    if (error) return InvalidArgument("cannot read {}: {}", path, error.message());
    if (size != file.size) {
      return InvalidArgument("{} has {} bytes, but the backup wrote {}", path, size, file.size);
    }
    all_bytes += size;
  }
  StatusLine line;
  uint64_t done = 0;
  for (const auto& [name, file] : files_) {
    ASSIGN_OR_RETURN(Input input, OpenFile(name));
    const absl::Status read = ReadToEnd(input, [&] {
      const double part = static_cast<double>(done + input.position());
      line.Show(fmt::format("{:3.0f}%  checked", 100 * part / static_cast<double>(all_bytes)));
    });
    RETURN_IF_ERROR(WithContext(input.name(), read));
    done += file.size;
  }
  return absl::OkStatus();
}

absl::StatusOr<Input> BackupReader::OpenFile(const std::string& name) const {
  const auto file = files_.find(name);
  if (file == files_.end()) {
    return InvalidArgument("{} does not list {}", (folder_ / kBackupManifest).string(), name);
  }
  return OpenVerifying(folder_ / name, file->second.digest,
                       InvalidArgument("it is damaged: its checksum is not the manifest's"));
}

}  // namespace tensorops::cli
