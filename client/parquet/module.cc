#include "client/parquet/module.h"

extern "C" [[gnu::visibility("default")]] const tensorops::pq::Library tensorops_parquet_library = {
    tensorops::pq::OpenReader, tensorops::pq::OpenWriter};
