#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "tensorops/client.h"

namespace tensorops::cli {

// NOT_FOUND lists the pipelines that there are.
inline absl::StatusOr<PipelineSpec> FindPipeline(const Client& client, std::string_view name) {
  ASSIGN_OR_RETURN(const std::vector<PipelineInfo> matches, client.ListPipelines(name));
  if (!matches.empty() && matches[0].name == name) return matches[0].pipeline;
  ASSIGN_OR_RETURN(const std::vector<PipelineInfo> pipelines, client.ListPipelines());
  std::string names;
  for (const PipelineInfo& info : pipelines) {
    names += (names.empty() ? "" : ", ") + info.name;
  }
  return Error(absl::StatusCode::kNotFound, "there is no pipeline {}; the server has {}",
               Quoted(name), names.empty() ? "none, and loads them from --pipelines DIR" : names);
}

}  // namespace tensorops::cli
