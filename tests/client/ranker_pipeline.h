#pragma once

namespace tensorops {

// It reads a map called "items".
constexpr char kRankerPipeline[] = R"(
inputs { key: "price" value { dtype: DT_FLOAT shape: [-1] } }
inputs { key: "ids" value { dtype: DT_INT64 shape: [-1, 2] } }
steps { name: "bin" bind { key: "input" value: "price" } bucketize { boundaries: [0.1, 10] } }
steps {
  name: "pool"
  bind { key: "keys" value: "ids" }
  batch_lookup { map_name: "items" combiner: COMBINER_SUM }
}
outputs { key: "bucket" value { reference: "bin.output" } }
outputs { key: "pooled" value { reference: "pool.values" } }
)";

}  // namespace tensorops
