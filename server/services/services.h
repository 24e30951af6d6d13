#pragma once

#include "server/calls/method.h"

namespace tensorops::server {

constexpr char kPipelineService[] = "tensorops.v1.PipelineService";

// Every method that the server has.
const Methods& AllMethods();

// The RPC of each op, in whichever service it is.
void AddOps(Methods& methods);
void AddMapService(Methods& methods);
// ImportMap, ExportMap and CopyMap.
void AddMapTransfers(Methods& methods);
void AddTableService(Methods& methods);
// Health, reflection and server info.
void AddStatusServices(Methods& methods);
// RunPipeline.
void AddPipelineRuns(Methods& methods);
// PublishPipeline and FindCheckKeys.
void AddPublishing(Methods& methods);
// The rest of that service.
void AddPipelineService(Methods& methods);
// Named pipelines as models of the Open Inference Protocol.
void AddInferenceService(Methods& methods);
void AddBackupService(Methods& methods);

}  // namespace tensorops::server
