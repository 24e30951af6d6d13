#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <simdjson.h>

#include <charconv>
#include <cmath>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"
#include "wire/http/inference_json.h"
#include "wire/inference_types.h"
#include "wire/typed_field.h"

namespace tensorops::http {
namespace {

namespace ondemand = simdjson::ondemand;
using JsonValue = ondemand::value;
using ondemand::json_type;

// For each byte of JSON: a padded copy, simdjson's index, and its unescaped strings.
constexpr size_t kParserBytesPerByte = 7;
// What one tensor or parameter comes to, here and as a message, beyond its text.
constexpr size_t kBytesOfAPart = 512;
// Of any value that is passed over.
constexpr int kMostDepth = 32;

absl::Status Malformed(simdjson::error_code error) {
  // The message starts with the code's name.
  const std::string_view message = simdjson::error_message(error);
  return InvalidArgument("the JSON is malformed: {}", message.substr(message.find(": ") + 2));
}

// `needed` is such as "a list".
template <typename T>
absl::StatusOr<T> Get(simdjson::simdjson_result<T> result, std::string_view needed = "a value") {
  T value{};
  const simdjson::error_code error = std::move(result).get(value);
  if (error == simdjson::SUCCESS) return value;
  if (error == simdjson::INCORRECT_TYPE) return InvalidArgument("it needs to be {}", needed);
  return Malformed(error);
}

std::string_view TokenOf(JsonValue value) {
  return absl::StripTrailingAsciiWhitespace(value.raw_json_token());
}

absl::Status ForEachItem(JsonValue list, absl::FunctionRef<absl::Status(JsonValue)> visit) {
  ASSIGN_OR_RETURN(ondemand::array items, Get(list.get_array(), "a list"));
  for (const auto item : items) {
    ASSIGN_OR_RETURN(const JsonValue value, Get(item));
    RETURN_IF_ERROR(visit(value));
  }
  return absl::OkStatus();
}

using VisitMember = absl::FunctionRef<absl::Status(std::string_view name, JsonValue value)>;

// A member that is null counts as absent. A failure is prefixed with the member's name.
absl::Status ForEachMember(ondemand::object& members, VisitMember visit) {
  for (auto member : members) {
    // Not unescaped, since simdjson has room to do that only once for each string.
    ASSIGN_OR_RETURN(const std::string_view name, Get(member.escaped_key()));
    ASSIGN_OR_RETURN(JsonValue value, Get(member.value()));
    if (TokenOf(value) == "null") continue;
    if (const absl::Status status = visit(name, value); !status.ok()) {
      return WithContext(Quoted(name), status);
    }
  }
  return absl::OkStatus();
}

absl::Status ForEachMember(JsonValue object, VisitMember visit) {
  ASSIGN_OR_RETURN(ondemand::object members, Get(object.get_object(), "an object"));
  return ForEachMember(members, visit);
}

// simdjson checks only what it is asked to read.
absl::Status PassOver(JsonValue value, int depth = 0) {
  if (depth > kMostDepth) return InvalidArgument("it is nested over {} deep", kMostDepth);
  absl::Status inner;
  const auto pass_over = [&](JsonValue item) { return inner = PassOver(item, depth + 1); };
  ASSIGN_OR_RETURN(const json_type type, Get(value.type()));
  if (type == json_type::array) return ForEachItem(value, pass_over);
  if (type == json_type::string) return Get(value.get_string()).status();
  if (type == json_type::boolean) return Get(value.get_bool()).status();
  if (type != json_type::object) {
    return TokenOf(value) == "null" ? absl::OkStatus() : Get(value.get_double()).status();
  }
  const absl::Status status =
      ForEachMember(value, [&](std::string_view, JsonValue item) { return pass_over(item); });
  // Without the names on the way, which could be many.
  return inner.ok() ? status : inner;
}

// from_chars rounds once, where simdjson would go by way of a double.
template <typename T>
std::optional<T> ParseNumber(std::string_view text) {
  if (text.size() >= 2 && text.front() == '"') text = text.substr(1, text.size() - 2);
  if constexpr (wire::kIs16BitFloat<T>) {
    const std::optional<double> wide = ParseNumber<double>(text);
    return wide ? ConvertNumber<T>(*wide) : std::nullopt;
  } else {
    T number{};
    const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
    if constexpr (kIsInteger<T>) {
      // A writer of "7.0" had a double, and from 2^53 on that may have lost digits.
      if (error == std::errc() && std::string_view(end, text.end()) == ".0" &&
          std::abs(static_cast<double>(number)) < 0x1p53) {
        return number;
      }
    }
    if (end != text.end() || text.empty()) return std::nullopt;
    if constexpr (std::is_same_v<T, float>) {
      // A double that is too small for a float is rounded to zero.
      const auto wide = error == std::errc() ? std::nullopt : ParseNumber<double>(text);
      if (wide) return ConvertNumber<float>(*wide);
    }
    return error == std::errc() ? std::optional(number) : std::nullopt;
  }
}

// Packs the elements of one tensor.
template <typename T>
class DataReader {
 public:
  DataReader(const InferenceTensor& tensor, size_t size, std::string& packed)
      : tensor_(tensor), size_(size), packed_(packed) {}

  absl::Status Read(JsonValue data) {
    RETURN_IF_ERROR(ReadList(data, 0));
    if (count_ == size_) return absl::OkStatus();
    return InvalidArgument("it has {} elements, but the shape {} needs {}", count_,
                           ShapeText(tensor_.shape), size_);
  }

 private:
  absl::Status ReadList(JsonValue list, size_t axis) {
    int64_t length = 0;
    bool has_lists = false;
    RETURN_IF_ERROR(ForEachItem(list, [&](JsonValue item) {
      const bool is_list = TokenOf(item).starts_with('[');
      if (length++ == 0) has_lists = is_list;
      const bool is_last_axis = axis + 1 >= tensor_.shape.size();
      if (is_list != has_lists || (is_list ? is_last_axis : axis != 0 && !is_last_axis)) {
        return Misshapen();
      }
      return is_list ? ReadList(item, axis + 1) : ReadElement(item);
    }));
    const bool is_flat = axis == 0 && !has_lists;
    return is_flat || length == tensor_.shape[axis] ? absl::OkStatus() : Misshapen();
  }

  absl::Status Misshapen() const {
    return InvalidArgument(
        "its lists need to be nested as the shape {} says, or to be one flat list",
        ShapeText(tensor_.shape));
  }

  absl::Status ReadElement(JsonValue item) {
    // Further ones are only counted, for the error.
    if (++count_ > size_) return absl::OkStatus();
    const std::string_view token = TokenOf(item);
    if constexpr (std::is_same_v<T, std::string_view>) {
      if (token.starts_with('"')) {
        ASSIGN_OR_RETURN(const std::string_view text, Get(item.get_string()));
        AppendRaw(packed_, static_cast<uint32_t>(text.size()));
        packed_.append(text);
        return absl::OkStatus();
      }
    } else if constexpr (std::is_same_v<T, bool>) {
      if (token == "true" || token == "false") {
        packed_.push_back(token == "true" ? 1 : 0);
        return absl::OkStatus();
      }
    } else if constexpr (kIsInteger<T> || kIsFloat<T>) {
      if (const std::optional<T> number = ParseNumber<T>(token)) {
        AppendRaw(packed_, *number);
        return absl::OkStatus();
      }
    }
    return InvalidArgument("element {} is {}, which is no {}", count_ - 1, Quoted(token),
                           tensor_.datatype);
  }

  const InferenceTensor& tensor_;
  const size_t size_;
  std::string& packed_;
  size_t count_ = 0;
};

class BodyReader {
 public:
  BodyReader(wire::MessageWriter::Piece binary, Budget& budget)
      : binary_(std::move(binary)), budget_(budget) {}

  absl::StatusOr<InferenceBody> Read(ondemand::document& document, size_t json_bytes) {
    json_bytes_ = json_bytes;
    InferenceBody body;
    ASSIGN_OR_RETURN(const json_type type, Get(document.type()));
    if (type != json_type::object) return InvalidArgument("the body needs to be a JSON object");
    ASSIGN_OR_RETURN(const JsonValue root, Get(document.get_value()));
    RETURN_IF_ERROR(ForEachMember(root, [&](std::string_view name, JsonValue value) {
      if (name == "model_name") return ReadText(value, body.model_name);
      if (name == "model_version") return ReadText(value, body.model_version);
      if (name == "id") return ReadText(value, body.id);
      if (name == "parameters") return ReadParameters(value, body.parameters);
      if (name == "inputs") return ReadTensors(value, body.inputs);
      if (name == "outputs") return ReadTensors(value, body.outputs);
      return PassOver(value);
    }));
    if (!document.at_end()) return InvalidArgument("the JSON is followed by more text");
    if (binary_.bytes.empty()) return body;
    return InvalidArgument("the body has {} bytes more than its tensors' binary_data_size",
                           binary_.bytes.size());
  }

 private:
  absl::Status ReadText(JsonValue value, std::string& text) {
    ASSIGN_OR_RETURN(const std::string_view view, Get(value.get_string(), "a string"));
    RETURN_IF_ERROR(budget_.Charge("the request", view.size()));
    text = view;
    return absl::OkStatus();
  }

  absl::Status ReadParameters(JsonValue object, ByName<Parameter>& parameters) {
    return ForEachMember(object, [&](std::string_view name, JsonValue value) -> absl::Status {
      const std::string_view token = TokenOf(value);
      if (token.starts_with('[') || token.starts_with('{')) return PassOver(value);
      RETURN_IF_ERROR(budget_.Charge("the request", kBytesOfAPart + name.size()));
      Parameter& parameter = parameters[std::string(name)];
      if (token.starts_with('"')) return ReadText(value, parameter.emplace<std::string>());
      if (token == "true" || token == "false") {
        parameter = token == "true";
      } else if (const auto integer = ParseNumber<int64_t>(token)) {
        parameter = *integer;
      } else if (const auto large = ParseNumber<uint64_t>(token)) {
        parameter = *large;
      } else {
        ASSIGN_OR_RETURN(parameter, Get(value.get_double()));
      }
      return absl::OkStatus();
    });
  }

  absl::Status ReadTensors(JsonValue list, std::vector<InferenceTensor>& tensors) {
    return ForEachItem(list, [&](JsonValue object) {
      RETURN_IF_ERROR(budget_.Charge("the request", kBytesOfAPart));
      InferenceTensor& tensor = tensors.emplace_back();
      const absl::Status status = ReadTensor(object, tensor);
      if (status.ok()) return status;
      return WithContext(
          tensor.name.empty() ? fmt::format("[{}]", tensors.size() - 1) : Quoted(tensor.name),
          status);
    });
  }

  absl::Status ReadTensor(JsonValue object, InferenceTensor& tensor) {
    bool has_shape = false;
    bool has_data = false;
    ASSIGN_OR_RETURN(ondemand::object members, Get(object.get_object(), "an object"));
    RETURN_IF_ERROR(ForEachMember(members, [&](std::string_view name, JsonValue value) {
      if (name == "name") return ReadText(value, tensor.name);
      if (name == "parameters") return ReadParameters(value, tensor.parameters);
      if (name == "datatype") return ReadText(value, tensor.datatype);
      if (name == "shape") {
        has_shape = true;
        return ReadShape(value, tensor.shape);
      }
      if (name != "data") return PassOver(value);
      return std::exchange(has_data, true) ? InvalidArgument("it is given twice")
                                           : absl::OkStatus();
    }));
    if (tensor.name.empty()) return InvalidArgument("it needs a name");
    if (has_data) {
      if (!has_shape || tensor.datatype.empty()) {
        return InvalidArgument("it has data, and so needs a shape and a datatype");
      }
      // The data may have come before them.
      RETURN_IF_ERROR(Get(members.reset()).status());
      RETURN_IF_ERROR(ForEachMember(members, [&](std::string_view name, JsonValue value) {
        return name == "data" ? ReadData(value, tensor) : absl::OkStatus();
      }));
    }
    return TakeBinary(tensor);
  }

  static absl::Status ReadShape(JsonValue list, Shape& shape) {
    shape.clear();
    return ForEachItem(list, [&](JsonValue item) {
      const std::optional<int64_t> size = ParseNumber<int64_t>(TokenOf(item));
      if (!size || shape.size() == kMaxRank) {
        return InvalidArgument("it needs to be a list of at most {} whole numbers", kMaxRank);
      }
      shape.push_back(*size);
      return absl::OkStatus();
    });
  }

  absl::Status ReadData(JsonValue data, InferenceTensor& tensor) {
    ASSIGN_OR_RETURN(const DType dtype, wire::DTypeOfInferenceName(tensor.datatype));
    ASSIGN_OR_RETURN(const size_t size, CountElements(tensor.shape));
    // No more than the JSON could hold. The text of strings counts among the parser's bytes.
    const size_t most = std::min(size, json_bytes_ / 2);
    const size_t bytes = most * (dtype == DType::kString ? sizeof(uint32_t) : ElementBytes(dtype));
    RETURN_IF_ERROR(budget_.Charge("the request", bytes));
    const auto packed = std::make_shared<std::string>();
    packed->reserve(bytes);
    RETURN_IF_ERROR(VisitDType(
        dtype, [&]<typename T>(T) { return DataReader<T>(tensor, size, *packed).Read(data); }));
    tensor.contents = {*packed, packed};
    return absl::OkStatus();
  }

  absl::Status TakeBinary(InferenceTensor& tensor) {
    const auto parameter = tensor.parameters.extract("binary_data_size");
    if (parameter.empty()) return absl::OkStatus();
    if (tensor.contents) return InvalidArgument("it has both data and binary_data_size");
    const int64_t* const size = std::get_if<int64_t>(&parameter.mapped());
    if (size == nullptr || static_cast<uint64_t>(*size) > binary_.bytes.size()) {
      return InvalidArgument(
          "its binary_data_size needs to be within the {} bytes that are left after the JSON, "
          "whose "
          "length the header {} gives",
          binary_.bytes.size(), kJsonLengthHeader);
    }
    tensor.contents = {binary_.bytes.substr(0, static_cast<size_t>(*size)), binary_.owner};
    tensor.is_binary = true;
    binary_.bytes.remove_prefix(static_cast<size_t>(*size));
    return absl::OkStatus();
  }

  wire::MessageWriter::Piece binary_;
  Budget& budget_;
  size_t json_bytes_ = 0;
};

}  // namespace

absl::StatusOr<InferenceBody> ReadInferenceBody(const wire::MessageWriter::Piece& body,
                                                std::optional<std::string_view> json_length,
                                                Budget& budget) {
  size_t length = body.bytes.size();
  if (json_length && (!absl::SimpleAtoi(*json_length, &length) || length > body.bytes.size())) {
    return InvalidArgument("{} is {}, but needs to be a number up to the body's {} bytes",
                           kJsonLengthHeader, Quoted(*json_length), body.bytes.size());
  }
  if (length == 0) return InvalidArgument("the body is empty, but needs to be JSON with inputs");
  RETURN_IF_ERROR(budget.Charge("parsing the JSON", length, kParserBytesPerByte));
  const simdjson::padded_string json(body.bytes.substr(0, length));
  ondemand::parser parser;
  ondemand::document document;
  if (const auto error = parser.iterate(json).get(document)) return Malformed(error);
  return BodyReader({body.bytes.substr(length), body.owner}, budget).Read(document, length);
}

}  // namespace tensorops::http
