#include <fmt/ranges.h>

#include "client/cli/commands.h"
#include "client/cli/inputs.h"
#include "client/cli/outputs.h"
#include "client/cpp/ops.h"
#include "client/formats/display.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

using client_internal::OpField;
using client_internal::OpSchema;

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
    return output.WriteList(tuple);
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
    if (!integers.given) return output.WriteList({result.integer_tensor, result.float_tensor});
    Outputs outputs;
    RETURN_IF_ERROR(outputs.Write(integers, result.integer_tensor));
    RETURN_IF_ERROR(outputs.Write(floats, result.float_tensor));
    return outputs.Commit();
  }
};

// Runs any op by name, with the fields that the op's protobuf descriptors declare.
struct AnyOp {
  Command command;
  const Parameter& name = command.OptionalArgument("NAME", "The op; without one, all are listed");
  const Parameter& fields = command.OptionalArguments(
      "FIELDS", "Each is FIELD=VALUE or FIELD:COLUMNS=FILE; repeat one that takes several tensors");
  const Parameter& dtypes =
      command.Option("--dtype FIELD=DTYPE,...", "Read or convert the tensors of a field as this");
  InputOptions files{command};
  NamedOutputOptions results{command};

  absl::Status Run(const Client& client) const {
    if (!name.given) return List(client_internal::AllOps());
    ASSIGN_OR_RETURN(const OpSchema* const op, client_internal::FindOp(name.text));
    if (fields.texts.empty()) return List({op, 1});
    ASSIGN_OR_RETURN(const ByName<OpArgument> arguments, ReadArguments(*op));
    ASSIGN_OR_RETURN(const OpResult result, client.RunOp(op->name, arguments));

    NamedTensors tensors;
    for (const std::string& field : op->results) {
      if (result.tensors.contains(field)) tensors.emplace_back(field, result.tensors.at(field));
      if (!result.lists.contains(field)) continue;
      size_t index = 0;
      for (const Tensor& element : result.lists.at(field)) {
        tensors.emplace_back(fmt::format("{}.{}", field, index++), element);
      }
    }
    std::vector<std::string> names;
    for (const auto& tensor : tensors) names.push_back(tensor.first);
    RETURN_IF_ERROR(results.Check("the op", names));
    const bool is_plain = tensors.size() == 1 && result.lists.empty() && !results.directory.given;
    return is_plain ? results.output.Write(tensors[0].second) : results.Write(std::move(tensors));
  }

  static std::string Describe(const OpField& field) {
    switch (field.kind) {
      case OpField::Kind::kTensor:
        return field.is_list ? "tensors" : "tensor";
      case OpField::Kind::kNumbers:
        return fmt::format("{} of {}", field.is_list ? "lists" : "list", NameOf(field.dtype));
      case OpField::Kind::kNumber:
        return std::string(NameOf(field.dtype));
      case OpField::Kind::kChoice:
        return fmt::format("{}", fmt::join(field.choices, " | "));
      case OpField::Kind::kDType:
        return "dtype";
      case OpField::Kind::kText:
        break;
    }
    return "text";
  }

  static absl::Status List(std::span<const OpSchema> ops) {
    std::vector<std::string> entries;
    for (const OpSchema& op : ops) {
      Grid grid(Grid::Align::kLeft);
      for (const OpField& field : op.fields) grid.Add({"  " + field.name, Describe(field)});
      entries.push_back(
          fmt::format("{} -> {}\n{}", op.name, fmt::join(op.results, ", "), grid.Take()));
    }
    return Print(fmt::format("{}", fmt::join(entries, "\n")));
  }

  absl::StatusOr<ByName<TypeChoice>> ChooseTypes(const OpSchema& op) const {
    ByName<TypeChoice> types;
    for (const OpField& field : op.fields) {
      if (field.kind == OpField::Kind::kTensor) types[field.name] = {.option = dtypes.name};
    }
    for (const std::string& text : ListOf(dtypes)) {
      const std::vector<std::string> parts = SplitList(text, '=');
      if (parts.size() != 2 || !types.contains(parts[0])) {
        return InvalidArgument("--dtype has {}, but needs FIELD=DTYPE for a tensor of {}",
                               Quoted(text), op.name);
      }
      ASSIGN_OR_RETURN(types[parts[0]].dtype, ParseDType(parts[1]));
    }
    return types;
  }

  absl::StatusOr<ByName<OpArgument>> ReadArguments(const OpSchema& op) const {
    ASSIGN_OR_RETURN(const ByName<TypeChoice> types, ChooseTypes(op));
    ByName<OpArgument> arguments;
    for (const std::string& text : fields.texts) {
      ASSIGN_OR_RETURN(const Assignment given, Assignment::Parse(text));
      ASSIGN_OR_RETURN(const OpField* const field, op.Find(given.source.name));
      if (arguments.contains(field->name) && !field->is_list) {
        return InvalidArgument("the field {} is given twice", Quoted(field->name));
      }
      OpArgument& argument = arguments.emplace(field->name, std::vector<Tensor>()).first->second;
      if (field->kind == OpField::Kind::kText || field->kind == OpField::Kind::kChoice) {
        argument = given.source.text;
      } else if (field->kind == OpField::Kind::kDType) {
        ASSIGN_OR_RETURN(const TypeChoice choice, ChooseDType(given.source));
        argument = *choice.dtype;
      } else {
        const auto type = types.find(field->name);
        ASSIGN_OR_RETURN(
            const Tensor tensor,
            given.ReadTensor(files, type == types.end() ? TypeChoice{field->dtype} : type->second));
        if (field->is_list) {
          std::get<std::vector<Tensor>>(argument.value).push_back(tensor);
        } else {
          argument = tensor;
        }
      }
    }
    return arguments;
  }
};

}  // namespace

void AddOpCommands(const Command& root) {
  root.Add<AnyOp>("op", {"Run any op by its name, or list the ops and their fields",
                         "tensorops op\n"
                         "tensorops op bucketize input=prices.npy boundaries=0,10,100\n"
                         "tensorops op stateless_shuffle value=a,b,c seed=1,2 alg=threefry\n"
                         "tensorops op hash input:city=rows.csv num_bins=1000\n"
                         "tensorops op encode input=2,0,2 num_tokens=3 mode=count"});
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
