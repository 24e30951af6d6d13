#include "server/calls/registration.h"
#include "server/services/served_op.h"
#include "server/services/services.h"

namespace tensorops::server {

void AddOpService(Methods& methods) {
  ServiceBuilder service(methods, "tensorops.v1.OpService", wire::ShortLists::kPad);
  service.Unary("Bucketize", kStateless, ServeOp<v1::BucketizeRequest>);
  service.Unary("StatelessShuffle", kStateless, ServeOp<v1::StatelessShuffleRequest>);
  service.Unary("MergeDedupData", kStateless, ServeOp<v1::MergeDedupDataRequest>);
  service.Unary("SplitDedupData", kStateless, ServeOp<v1::SplitDedupDataRequest>);
}

}  // namespace tensorops::server
