#include "server/services/services.h"

namespace tensorops::server {

const Methods& AllMethods() {
  static const Methods all = [] {
    Methods methods;
    AddOps(methods);
    AddMapService(methods);
    AddMapTransfers(methods);
    AddTableService(methods);
    AddStatusServices(methods);
    AddPipelineRuns(methods);
    AddPublishing(methods);
    AddPipelineService(methods);
    AddInferenceService(methods);
    AddBackupService(methods);
    return methods;
  }();
  return all;
}

}  // namespace tensorops::server
