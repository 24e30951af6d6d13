#pragma once

#include "server/calls/method.h"

namespace tensorops::server {

// Every method that the server has.
const Methods& AllMethods();

void AddOpService(Methods& methods);
void AddMapService(Methods& methods);
// ImportMap, ExportMap and CopyMap.
void AddMapTransfers(Methods& methods);
// Health, reflection and server info.
void AddStatusServices(Methods& methods);

}  // namespace tensorops::server
