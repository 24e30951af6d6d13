#pragma once

#include <absl/status/statusor.h>

#include <cstdio>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/digests.h"
#include "client/io/file.h"

// A backup's files and manifest, as docs/contributing/formats.md gives them, not their meaning.
namespace tensorops::cli {

// Destroying it before Commit removes whatever it has made.
class BackupWriter {
 public:
  // The folder must be new or empty.
  static absl::StatusOr<std::unique_ptr<BackupWriter>> Open(const std::string& folder);

  BackupWriter(const BackupWriter&) = delete;
  ~BackupWriter();

  // Closes the previous file, and fails if this one exists. `remark` is for people who read the
  // manifest.
  absl::Status BeginFile(const std::string& name, std::string_view remark);
  absl::Status Write(std::string_view bytes);
  // Syncs the files, and only then writes the manifest.
  absl::Status Commit();

 private:
  struct OpenFile {
    std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream;
    Digester digester;
    std::string remark;
    uint64_t size = 0;
  };

  explicit BackupWriter(std::filesystem::path folder) : folder_(std::move(folder)) {}

  absl::Status EndFile();

  const std::filesystem::path folder_;
  bool made_folder_ = false;
  // The last element describes `file_`.
  std::vector<std::filesystem::path> made_files_;
  std::optional<OpenFile> file_;
  std::string manifest_lines_;
};

class BackupReader {
 public:
  // Reads all of each file, and fails unless it is as the manifest says.
  static absl::StatusOr<BackupReader> Open(const std::string& folder);

  // The input's last read fails if the file no longer has the manifest's digest.
  absl::StatusOr<Input> OpenFile(const std::string& name) const;

 private:
  struct ListedFile {
    std::string digest;
    uint64_t size = 0;
  };

  explicit BackupReader(std::filesystem::path folder) : folder_(std::move(folder)) {}

  absl::Status ParseManifest(std::string_view text);
  absl::Status VerifyFiles() const;

  std::filesystem::path folder_;
  std::map<std::string, ListedFile> files_;
};

}  // namespace tensorops::cli
