#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string_view>

#include "tensorops/v1/pipeline.pb.h"

// Reads a pipeline as people write one: protobuf's JSON, or its text format.
namespace tensorops::wire {

enum class PipelineFormat { kJson, kText };

// By the ending `.json` or `.txtpb`.
std::optional<PipelineFormat> PipelineFormatOf(std::string_view file_name);

// `text` is UTF-8, with or without a byte-order mark. INVALID_ARGUMENT says what cannot be parsed;
// whether the pipeline makes sense is for the server to say.
absl::StatusOr<v1::Pipeline> ParsePipeline(std::string_view text, PipelineFormat format);

}  // namespace tensorops::wire
