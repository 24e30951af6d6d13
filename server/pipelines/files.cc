#include "server/pipelines/files.h"

#include <spdlog/spdlog.h>

#include <filesystem>
#include <set>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "server/config/text_file.h"
#include "wire/pipeline_text.h"

namespace tensorops::server {
namespace {

namespace fs = std::filesystem;

// Leaves out hidden files, which editors and Kubernetes volumes put beside the real ones.
absl::StatusOr<std::set<fs::path>> ListFiles(const std::string& path) {
  std::set<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with('.')) continue;
    if (wire::PipelineFormatOf(name)) {
      files.insert(entry->path());
    } else {
      spdlog::warn("ignoring {} in --pipelines: it does not end in .json or .txtpb", Quoted(name));
    }
  }
  if (error) return InvalidArgument("cannot list it: {}", error.message());
  if (files.size() > kMostPipelineFiles) {
    return InvalidArgument("it has {} pipelines, but at most {} are allowed", files.size(),
                           kMostPipelineFiles);
  }
  return files;
}

absl::StatusOr<std::string> ReadDefinition(const fs::path& file, size_t limit) {
  RETURN_IF_ERROR(CheckMapName("the name before its ending", file.stem().string()));
  std::error_code error;
  const uintmax_t size = fs::file_size(file, error);
  if (error) return InvalidArgument("cannot read it: {}", error.message());
  if (size > limit) {
    return InvalidArgument("it has {} bytes, but the limit is {} (--max-message-bytes)", size,
                           limit);
  }
  const std::optional<std::string> text = ReadTextFile(file);
  if (!text) return InvalidArgument("cannot open it");
  ASSIGN_OR_RETURN(const v1::Pipeline parsed,
                   wire::ParsePipeline(*text, *wire::PipelineFormatOf(file.string())));
  return parsed.SerializeAsString();
}

}  // namespace

absl::Status ReadPipelineFiles(
    const std::string& directory, size_t limit,
    absl::FunctionRef<absl::Status(const std::string& name, std::string definition)> use) {
  ASSIGN_OR_RETURN(const std::set<fs::path> files, ListFiles(directory));
  std::set<std::string> names;
  for (const fs::path& file : files) {
    const std::string name = file.stem();
    absl::StatusOr<std::string> definition = ReadDefinition(file, limit);
    const absl::Status used =
        definition.ok() ? use(name, *std::move(definition)) : definition.status();
    RETURN_IF_ERROR(WithContext(Quoted(file.filename().string()), used));
    if (!names.insert(name).second) {
      return InvalidArgument("two files are for the pipeline {}", Quoted(name));
    }
  }
  return absl::OkStatus();
}

}  // namespace tensorops::server
