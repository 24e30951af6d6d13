#include "server/pipelines/directory.h"

#include <spdlog/spdlog.h>

#include <filesystem>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "server/config/text_file.h"
#include "server/pipelines/compile.h"
#include "server/pipelines/named_pipeline.h"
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
  if (files.size() > PipelineDirectory::kMostPipelines) {
    return InvalidArgument("it has {} pipelines, but at most {} are allowed", files.size(),
                           PipelineDirectory::kMostPipelines);
  }
  return files;
}

absl::StatusOr<NamedPipeline> ReadPipeline(const fs::path& file, size_t limit) {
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
  ASSIGN_OR_RETURN(v1::Pipeline parsed,
                   wire::ParsePipeline(*text, *wire::PipelineFormatOf(file.string())));
  const auto message = std::make_shared<const v1::Pipeline>(std::move(parsed));
  wire::TensorDecoder decoder(message, wire::ShortLists::kRefuse, Budget(limit));
  ASSIGN_OR_RETURN(Pipeline pipeline, CompilePipeline(*message, decoder));
  return NamedPipeline{message, std::move(pipeline), std::make_shared<PipelineMetrics>()};
}

absl::StatusOr<PipelineDirectory::Set> ReadSet(const std::string& path, size_t limit,
                                               const PipelineDirectory::Set& running) {
  ASSIGN_OR_RETURN(const std::set<fs::path> files, ListFiles(path));
  PipelineDirectory::Set set;
  for (const fs::path& file : files) {
    absl::StatusOr<NamedPipeline> named = ReadPipeline(file, limit);
    RETURN_IF_ERROR(WithContext(Quoted(file.filename().string()), named.status()));
    const std::string name = file.stem();
    if (const auto old = running.find(name); old != running.end()) {
      named->metrics = old->second->metrics;
    }
    if (!set.emplace(name, std::make_shared<NamedPipeline>(*std::move(named))).second) {
      return InvalidArgument("two files are for the pipeline {}", Quoted(name));
    }
  }
  return set;
}

}  // namespace

absl::Status PipelineDirectory::Load(const std::string& path, size_t limit) {
  // Held to the end, so that the old set is not freed under the lock.
  const std::shared_ptr<const Set> running = All();
  absl::StatusOr<Set> set = ReadSet(path, limit, *running);
  if (!set.ok()) {
    last_load_ok_ = false;
    return WithContext("--pipelines " + path, set.status());
  }
  auto next = std::make_shared<const Set>(*std::move(set));
  Lock lock(mutex_);
  set_ = std::move(next);
  last_load_ok_ = true;
  return absl::OkStatus();
}

std::shared_ptr<const PipelineDirectory::Set> PipelineDirectory::All() const {
  ReaderLock lock(mutex_);
  return set_;
}

absl::StatusOr<std::shared_ptr<const NamedPipeline>> PipelineDirectory::Find(
    std::string_view name) const {
  ReaderLock lock(mutex_);
  if (const auto named = set_->find(name); named != set_->end()) return named->second;
  return Error(absl::StatusCode::kNotFound, "there is no pipeline {} among the {} of --pipelines",
               Quoted(name), set_->size());
}

}  // namespace tensorops::server
