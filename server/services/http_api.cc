#include "server/services/http_api.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <map>
#include <vector>

#include "core/base/status.h"
#include "inference/inference.pb.h"
#include "server/calls/request_bytes.h"
#include "server/services/inference_regions.h"

namespace tensorops::server {
namespace {

using http::JsonString;

constexpr std::string_view kInferMethod = "ModelInfer";

int HttpStatusOf(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return 200;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kUnimplemented:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kPermissionDenied:
      return 403;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kCancelled:
    case absl::StatusCode::kDeadlineExceeded:
      return 408;
    case absl::StatusCode::kResourceExhausted:
      return ReasonOf(status) == Reason::kTooLarge ? 413 : 503;
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

// The rest of the first line, and any header that the status needs.
std::string_view AfterHttpStatus(int status) {
  static const std::map<int, std::string_view> texts = {
      {200, "OK"},
      {400, "Bad Request"},
      {401, "Unauthorized\r\nWWW-Authenticate: Bearer"},
      {403, "Forbidden"},
      {404, "Not Found"},
      {405, "Method Not Allowed"},
      {408, "Request Timeout"},
      {413, "Content Too Large"},
      {415, "Unsupported Media Type"},
      {431, "Request Header Fields Too Large"},
      {500, "Internal Server Error"},
      {503, "Service Unavailable"}};
  return texts.at(status);
}

void SetParameters(const ByName<http::Parameter>& from, InferParameters& to) {
  for (const auto& [name, parameter] : from) {
    inference::InferParameter& value = to[name];
    if (const auto* const flag = std::get_if<bool>(&parameter)) value.set_bool_param(*flag);
    if (const auto* const number = std::get_if<int64_t>(&parameter)) value.set_int64_param(*number);
    if (const auto* const large = std::get_if<uint64_t>(&parameter)) value.set_uint64_param(*large);
    if (const auto* const real = std::get_if<double>(&parameter)) value.set_double_param(*real);
    if (const auto* const text = std::get_if<std::string>(&parameter))
      value.set_string_param(*text);
  }
}

// Replies have no other kinds.
ByName<http::Parameter> ParametersOf(const InferParameters& from) {
  ByName<http::Parameter> parameters;
  for (const auto& [name, value] : from) {
    if (value.has_int64_param()) parameters[name] = value.int64_param();
    if (value.has_uint64_param()) parameters[name] = value.uint64_param();
    if (value.has_string_param()) parameters[name] = value.string_param();
  }
  return parameters;
}

absl::StatusOr<bool> FlagOf(const ByName<http::Parameter>& parameters, std::string_view name,
                            bool if_absent) {
  const auto parameter = parameters.find(name);
  if (parameter == parameters.end()) return if_absent;
  if (const bool* const flag = std::get_if<bool>(&parameter->second)) return *flag;
  return InvalidArgument("the parameter {} needs to be true or false", name);
}

template <typename Items, typename Describe>
std::string JsonList(const Items& items, Describe describe) {
  const auto append = [&](std::string* json, const auto& item) { *json += describe(item); };
  return "[" + absl::StrJoin(items, ",", append) + "]";
}

std::string DescribeModel(const inference::ModelMetadataResponse& model) {
  const auto describe = [](const inference::ModelMetadataResponse::TensorMetadata& tensor) {
    return fmt::format(R"({{"name":{},"datatype":"{}","shape":[{}]}})", JsonString(tensor.name()),
                       tensor.datatype(), absl::StrJoin(tensor.shape(), ","));
  };
  return fmt::format(R"({{"name":{},"versions":{},"platform":{},"inputs":{},"outputs":{}}})",
                     JsonString(model.name()), JsonList(model.versions(), JsonString),
                     JsonString(model.platform()), JsonList(model.inputs(), describe),
                     JsonList(model.outputs(), describe));
}

template <typename Message>
absl::StatusOr<Message> Parsed(const wire::ReceivedBytes& bytes) {
  Message message;
  RETURN_IF_ERROR(ParseInto(bytes, message));
  return message;
}

wire::MessageWriter JsonBody(std::string_view json) {
  wire::MessageWriter body;
  body.AddEncoded(json);
  return body;
}

}  // namespace

HttpExchange::HttpExchange(const http::Message& request)
    : request_json_length_(request.Header(http::kJsonLengthHeader)),
      wants_body_(request.method != "HEAD") {
  FindMethod(request);
  if (!refusal_.ok()) return;
  path_ = "/inference.GRPCInferenceService/" + method_;
  const std::string_view encoding = request.Header("content-encoding").value_or("identity");
  if (!absl::EqualsIgnoreCase(encoding, "identity")) {
    refusal_ = Refuse(415, InvalidArgument("Content-Encoding is {}, but compressed requests are "
                                           "refused, since they would evade the memory limits",
                                           Quoted(encoding)));
  }
  // Any page that a user opens may post to loopback, but it can add no token unasked.
  if (request.Header("origin") && !request.Header("authorization")) {
    refusal_ = absl::PermissionDeniedError(
        "a request with an Origin comes from a web page, and so needs an Authorization header");
  }
}

void HttpExchange::FindMethod(const http::Message& request) {
  const std::string_view target =
      std::string_view(request.target).substr(0, request.target.find('?'));
  std::vector<std::string_view> words = absl::StrSplit(target, '/', absl::SkipEmpty());
  // A pipeline's name has no character that a URL escapes.
  if (words.size() >= 3 && words[1] == "models") {
    model_ = std::exchange(words[2], "NAME");
    if (words.size() >= 5 && words[3] == "versions") {
      version_ = words[4];
      words.erase(words.begin() + 3, words.begin() + 5);
    }
  }
  static const ByName<std::string_view> methods = {{"v2", "ServerMetadata"},
                                                   {"v2/health/live", "ServerLive"},
                                                   {"v2/health/ready", "ServerReady"},
                                                   {"v2/models/NAME", "ModelMetadata"},
                                                   {"v2/models/NAME/config", "ModelConfig"},
                                                   {"v2/models/NAME/infer", kInferMethod},
                                                   {"v2/models/NAME/ready", "ModelReady"}};
  const auto method = methods.find(absl::StrJoin(words, "/"));
  if (method == methods.end()) {
    refusal_ = Error(absl::StatusCode::kNotFound,
                     "there is nothing at {}; try /v2/models/NAME or /v2/models/NAME/infer",
                     Quoted(target));
    return;
  }
  method_ = method->second;
  if (takes_body() ? request.method != "POST" : request.method != "GET" && wants_body_) {
    refusal_ = Refuse(405, InvalidArgument("{} needs {}, not {}", Quoted(target),
                                           takes_body() ? "POST" : "GET", Quoted(request.method)));
  }
}

bool HttpExchange::takes_body() const { return method_ == kInferMethod; }

absl::Status HttpExchange::Refuse(int http_status, absl::Status failure) {
  exact_status_ = {failure, http_status};
  return failure;
}

absl::StatusOr<wire::MessageWriter> HttpExchange::ToRequest(const wire::ReceivedBytes& received,
                                                            Budget& budget) {
  if (!std::ranges::all_of(model_ + version_, absl::ascii_isgraph)) {
    return Error(absl::StatusCode::kNotFound, "there is no pipeline {}", Quoted(model_));
  }
  if (takes_body()) return ToInferRequest({received.pieces.front(), received.owner}, budget);
  // Every other request has these two fields, or none.
  inference::ModelMetadataRequest request;
  request.set_name(model_);
  request.set_version(version_);
  return wire::MessageWriter(request);
}

absl::StatusOr<wire::MessageWriter> HttpExchange::ToInferRequest(
    const wire::MessageWriter::Piece& body, Budget& budget) {
  ASSIGN_OR_RETURN(const http::InferenceBody given,
                   http::ReadInferenceBody(body, request_json_length_, budget));
  if (given.inputs.empty()) return InvalidArgument(R"(the body needs a list of "inputs")");
  inference::ModelInferRequest fields;
  fields.set_model_name(model_);
  fields.set_model_version(version_);
  fields.set_id(given.id);
  SetParameters(given.parameters, *fields.mutable_parameters());
  ASSIGN_OR_RETURN(is_binary_by_default_, FlagOf(given.parameters, "binary_data_output", false));
  for (const http::InferenceTensor& tensor : given.outputs) {
    auto& output = *fields.add_outputs();
    output.set_name(tensor.name);
    SetParameters(tensor.parameters, *output.mutable_parameters());
    ASSIGN_OR_RETURN(is_binary_[tensor.name],
                     FlagOf(tensor.parameters, "binary_data", is_binary_by_default_));
  }
  wire::MessageWriter request;
  for (const http::InferenceTensor& tensor : given.inputs) {
    auto& input = *fields.add_inputs();
    input.set_name(tensor.name);
    input.set_datatype(tensor.datatype);
    input.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    SetParameters(tensor.parameters, *input.mutable_parameters());
    if (tensor.contents) {
      RETURN_IF_ERROR(request.AddBytes(inference::ModelInferRequest::kRawInputContentsFieldNumber,
                                       *tensor.contents, budget));
    } else if (!NamesRegion(input.parameters())) {
      return InvalidArgument("input {} needs data, or a binary_data_size", Quoted(tensor.name));
    }
  }
  request.AddFields(fields);
  return request;
}

absl::StatusOr<wire::MessageWriter> HttpExchange::FromReply(const wire::ReceivedBytes& reply,
                                                            Budget& budget) {
  if (takes_body()) return FromInferReply(reply, budget);
  if (method_ == "ServerMetadata") {
    ASSIGN_OR_RETURN(const auto server, Parsed<inference::ServerMetadataResponse>(reply));
    return JsonBody(fmt::format(R"({{"name":{},"version":{},"extensions":["binary_tensor_data"]}})",
                                JsonString(server.name()), JsonString(server.version())));
  }
  if (method_ == "ModelMetadata") {
    ASSIGN_OR_RETURN(const auto model, Parsed<inference::ModelMetadataResponse>(reply));
    return JsonBody(DescribeModel(model));
  }
  if (method_ == "ModelConfig") {
    ASSIGN_OR_RETURN(const auto model, Parsed<inference::ModelConfigResponse>(reply));
    return JsonBody(fmt::format(R"({{"name":{},"platform":{},"max_batch_size":0}})",
                                JsonString(model.config().name()),
                                JsonString(model.config().platform())));
  }
  // The three replies about health have the same form. Most clients read only the status.
  ASSIGN_OR_RETURN(const auto health, Parsed<inference::ServerReadyResponse>(reply));
  if (!health.ready()) exact_status_ = {absl::OkStatus(), 400};
  const std::string name = model_.empty() ? "" : fmt::format(R"("name":{},)", JsonString(model_));
  return JsonBody(fmt::format(R"({{{}"{}":{}}})", name, method_ == "ServerLive" ? "live" : "ready",
                              health.ready()));
}

absl::StatusOr<wire::MessageWriter> HttpExchange::FromInferReply(const wire::ReceivedBytes& reply,
                                                                 Budget& budget) {
  RETURN_IF_ERROR(budget.Borrow("the reply", reply.size));
  const auto response = std::make_shared<inference::ModelInferResponse>();
  RETURN_IF_ERROR(ParseInto(reply, *response));
  http::InferenceBody body = {response->model_name(), response->model_version(), response->id(),
                              ParametersOf(response->parameters())};
  for (int i = 0; i < response->outputs_size(); ++i) {
    const auto& output = response->outputs(i);
    http::InferenceTensor& tensor = body.outputs.emplace_back(
        output.name(), output.datatype(), Shape(output.shape().begin(), output.shape().end()),
        ParametersOf(output.parameters()));
    if (!NamesRegion(output.parameters())) {
      tensor.contents = {response->raw_output_contents(i), response};
    }
    const auto asked = is_binary_.find(tensor.name);
    tensor.is_binary = asked == is_binary_.end() ? is_binary_by_default_ : asked->second;
  }
  ASSIGN_OR_RETURN(http::WrittenBody written, http::WriteInferenceBody(body, budget));
  reply_json_length_ = written.json_length;
  return std::move(written.bytes);
}

wire::MessageWriter HttpExchange::Respond(const absl::Status& status,
                                          std::optional<wire::MessageWriter> body,
                                          bool keeps_alive) const {
  const int code = status == exact_status_.first ? exact_status_.second : HttpStatusOf(status);
  const bool has_binary = status.ok() && reply_json_length_;
  if (!status.ok() || !body) {
    body = JsonBody(fmt::format(R"({{"error":{}}})", JsonString(MessageOf(status))));
  }
  std::string head = fmt::format(
      "HTTP/1.1 {} {}\r\nContent-Type: application/{}\r\nContent-Length: {}\r\nConnection: {}\r\n",
      code, AfterHttpStatus(code), has_binary ? "octet-stream" : "json", body->size(),
      keeps_alive ? "keep-alive" : "close");
  if (has_binary) head += fmt::format("{}: {}\r\n", http::kJsonLengthHeader, *reply_json_length_);
  if (code == 405) head += takes_body() ? "Allow: POST\r\n" : "Allow: GET, HEAD\r\n";
  if (const std::string_view reason = ReasonName(ReasonOf(status)); !reason.empty()) {
    head += fmt::format("Tensorops-Reason: {}\r\n", reason);
  }
  wire::MessageWriter response;
  response.AddEncoded(head + "\r\n");
  if (wants_body_) response.Append(*std::move(body));
  return response;
}

}  // namespace tensorops::server
