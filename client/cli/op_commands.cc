#include <fmt/ranges.h>

#include "client/cli/commands.h"
#include "client/cli/inputs.h"
#include "client/cli/io/display.h"
#include "client/cli/io/json_files.h"
#include "client/cli/io/type_names.h"
#include "client/cli/outputs.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

// The one tensor that an op works on.
struct MainInput {
  Command command;
  const Parameter& source = command.Argument("INPUT", "A tensor");
  const Parameter& dtype = command.Option("--dtype DTYPE", "Read or convert INPUT as this");
  const Parameter& columns =
      command.Option("--columns LIST", "Take these columns of a table: names, 3 or 2-5");

  absl::StatusOr<Tensor> Read(const InputOptions& files) const {
    ASSIGN_OR_RETURN(const TypeChoice type, ChooseDType(dtype));
    return files.ReadTensor(source, {type, ListOf(columns), columns.name});
  }
};

struct Bucketize {
  Command command;
  MainInput input{command};
  const Parameter& boundaries = command.Option("-b,--boundaries TENSOR", "Ascending numbers");
  const Parameter& column_boundaries = command.Option(
      "--column-boundaries LISTS", "In their place, a list or row for each column of INPUT");
  InputOptions files{command};
  OutputOptions output{command};

  absl::Status Run(const Client& client) const {
    if (boundaries.given == column_boundaries.given) {
      return InvalidArgument("give either --boundaries or --column-boundaries");
    }
    ASSIGN_OR_RETURN(const Tensor values, input.Read(files));
    ASSIGN_OR_RETURN(const Tensor buckets,
                     boundaries.given ? RunWhole(client, values) : RunByColumn(client, values));
    return output.Write(buckets);
  }

  absl::StatusOr<Tensor> RunWhole(const Client& client, const Tensor& values) const {
    ASSIGN_OR_RETURN(const Tensor list, files.ReadTensor(boundaries, {{.dtype = DType::kFloat}}));
    if (CountRows(list) != 1 && CountRows(list) != list.size()) {
      return InvalidArgument("--boundaries is {}, but needs one list; see --column-boundaries",
                             NameOf({list.dtype(), list.shape()}));
    }
    return client.Bucketize(values, ToVector<float>(list));
  }

  absl::StatusOr<Tensor> RunByColumn(const Client& client, const Tensor& values) const {
    ASSIGN_OR_RETURN(const std::vector<Tensor> rows, files.ReadRows(column_boundaries, [](size_t) {
      return TypeChoice{.dtype = DType::kFloat};
    }));
    if (rows.empty()) return InvalidArgument("--column-boundaries needs a list for each column");
    std::vector<std::vector<float>> lists;
    lists.reserve(rows.size());
    for (const Tensor& row : rows) lists.push_back(ToVector<float>(row));
    return client.BucketizeColumns(values, lists);
  }
};

struct Shuffle {
  Command command;
  MainInput input{command};
  const Parameter& seed = command.Option("--seed A,B", "As tf.random's stateless ops take it");
  const Parameter& key = command.Option("--key KEY", "With --counter, in place of --seed");
  const Parameter& counter = command.Option("--counter A[,B]", "Two for philox, one for threefry");
  const Parameter& alg = command.Option("--alg NAME", "philox or threefry [philox]");
  const Parameter& permutation =
      command.Option("--permutation FILE", "Also write where each row came from");
  InputOptions files{command};
  OutputOptions output{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const ShuffleOptions options, ParseOptions());
    ASSIGN_OR_RETURN(const Tensor value, input.Read(files));
    ASSIGN_OR_RETURN(const ShuffleResult result, client.StatelessShuffle(value, options));
    return output.Write(result.output, permutation, result.permutation.value_or(Tensor()));
  }

  absl::StatusOr<ShuffleOptions> ParseOptions() const {
    if (seed.given == key.given || key.given != counter.given) {
      return InvalidArgument("give either --seed, or --key and --counter");
    }
    if (alg.given && alg.text != "philox" && alg.text != "threefry") {
      return InvalidArgument("--alg is {}, but needs to be philox or threefry", Quoted(alg.text));
    }
    ShuffleOptions options = {
        .alg = alg.text == "threefry" ? RngAlgorithm::kThreeFry : RngAlgorithm::kPhilox,
        .return_permutation = permutation.given};
    ASSIGN_OR_RETURN(options.seed, ParseNumbers<int64_t>(seed));
    ASSIGN_OR_RETURN(options.key, ParseNumbers<uint64_t>(key));
    ASSIGN_OR_RETURN(options.counter, ParseNumbers<uint64_t>(counter));
    return options;
  }
};

// What merge-dedup and split-dedup both take.
struct DedupParameters {
  struct Values {
    Tensor mask;
    TypeChoice integers;
    TypeChoice floats;
    DedupOptions options;
  };

  Command command;
  const Parameter& mask =
      command.RequiredOption("--mask TENSOR", "Rows of [kind, span]; 0 is integer and 1 is float");
  const Parameter& integer_type =
      command.Option("--integer-type DTYPE", "int32, int64, uint32 or uint64 [int64]");
  const Parameter& float_type =
      command.Option("--float-type DTYPE", "float16, bfloat16 or float32 [float32]");
  const Parameter& cores = command.Option("--cores N", "Shard over this many cores per replica");

  absl::StatusOr<Values> Read(const InputOptions& files) const {
    Values values;
    ASSIGN_OR_RETURN(values.mask, files.ReadTensor(mask, {{.dtype = DType::kInt32}}));
    // [] has no second axis to show that it is a matrix.
    if (values.mask.size() == 0) values.mask = *values.mask.Reshape({0, 2});
    ASSIGN_OR_RETURN(values.integers, ChooseDType(integer_type));
    ASSIGN_OR_RETURN(values.floats, ChooseDType(float_type));
    values.integers.expected_dtype = DType::kInt64;
    values.floats.expected_dtype = DType::kFloat;
    ASSIGN_OR_RETURN(const int32_t core_count, ParsePositive<int32_t>(cores));
    if (cores.given) values.options.spmd_cores = core_count;
    return values;
  }
};

// Several tensors fit only the formats that allow lists of unequal length.
absl::Status WriteTuple(const OutputOptions& output, const std::vector<Tensor>& tuple) {
  Outputs outputs;
  ASSIGN_OR_RETURN(const Destination destination, output.Open(outputs));
  std::string text;
  if (destination.format == Format::kJson) {
    std::vector<std::string> lists;
    for (const Tensor& element : tuple) {
      ASSIGN_OR_RETURN(lists.emplace_back(), JsonText(element));
    }
    text = fmt::format("[{}]\n", fmt::join(lists, ", "));
  } else if (destination.format == Format::kTable) {
    Grid grid(Grid::Align::kLeft);
    for (const Tensor& element : tuple) {
      grid.Add({NameOf({element.dtype(), element.shape()}), DisplayText(element)});
    }
    text = grid.Take();
  } else {
    return InvalidArgument("the result is several tensors, which only table and json can hold");
  }
  RETURN_IF_ERROR(destination.output->Write(text));
  return outputs.Commit();
}

struct MergeDedup {
  Command command;
  const Parameter& integers = command.Argument("INTEGERS", "A vector");
  const Parameter& floats = command.Argument("FLOATS", "A vector");
  DedupParameters dedup{command};
  InputOptions files{command};
  OutputOptions output{command};

  absl::Status Run(const Client& client) const {
    ASSIGN_OR_RETURN(const DedupParameters::Values values, dedup.Read(files));
    DedupVectors vectors;
    ASSIGN_OR_RETURN(vectors.integer_tensor, files.ReadTensor(integers, {values.integers}));
    ASSIGN_OR_RETURN(vectors.float_tensor, files.ReadTensor(floats, {values.floats}));
    ASSIGN_OR_RETURN(const std::vector<Tensor> tuple,
                     client.MergeDedupData(vectors, values.mask, values.options));
    return WriteTuple(output, tuple);
  }
};

struct SplitDedup {
  Command command;
  const Parameter& tuple = command.Argument("TUPLE", "A list of vectors, inline or in JSON");
  DedupParameters dedup{command};
  const Parameter& integers = command.Option("--integers FILE", "Write the integer vector here");
  const Parameter& floats = command.Option("--floats FILE", "Write the float vector here");
  InputOptions files{command};
  OutputOptions output{command};

  absl::Status Run(const Client& client) const {
    if (integers.given != floats.given || (integers.given && output.given())) {
      return InvalidArgument("--integers and --floats go together, without --output or --format");
    }
    ASSIGN_OR_RETURN(DedupParameters::Values values, dedup.Read(files));
    values.options.integer_type = values.integers.dtype.value_or(DType::kInt64);
    values.options.float_type = values.floats.dtype.value_or(DType::kFloat);
    const std::span<const int32_t> mask = values.mask.values<int32_t>();
    ASSIGN_OR_RETURN(const std::vector<Tensor> input, files.ReadRows(tuple, [&](size_t row) {
      // With sharding the mask repeats for each core.
      return !mask.empty() && mask[2 * row % mask.size()] == 0 ? values.integers : values.floats;
    }));
    ASSIGN_OR_RETURN(const DedupVectors result,
                     client.SplitDedupData(input, values.mask, values.options));
    if (!integers.given) return WriteTuple(output, {result.integer_tensor, result.float_tensor});
    Outputs outputs;
    RETURN_IF_ERROR(outputs.Write(integers, result.integer_tensor));
    RETURN_IF_ERROR(outputs.Write(floats, result.float_tensor));
    return outputs.Commit();
  }
};

}  // namespace

void AddOpCommands(const Command& root) {
  root.Add<Bucketize>(
      "bucketize",
      {"Replace each number with the index of its bucket",
       "tensorops bucketize '[[-5,10000],[150,10],[5,100]]' -b 0,10,100\n"
       "tensorops bucketize sales.csv --columns price -b quantiles.npy -o buckets.npy\n"
       "tensorops bucketize '[[1,20],[3,40]]' --column-boundaries '[[2],[10,30]]'"});
  root.Add<Shuffle>("shuffle",
                    {"Permute a tensor's rows, reproducibly",
                     "tensorops shuffle 0,1,2,3,4,5,6,7,8,9 --seed 1,2\n"
                     "tensorops shuffle rows.npy --seed 1,2 -o mixed.npy --permutation order.npy"});
  root.Add<MergeDedup>("merge-dedup",
                       {"Cut an integer and a float vector into a tuple",
                        "tensorops merge-dedup '[1,2,3]' '[0.1]' --mask '[[0,2],[1,1],[0,1]]'"});
  root.Add<SplitDedup>("split-dedup",
                       {"Join a tuple back into those two vectors",
                        "tensorops split-dedup '[[1,2],[0.1],[3]]' --mask '[[0,2],[1,1],[0,1]]'"});
}

}  // namespace tensorops::cli
