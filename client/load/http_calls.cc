#include "client/load/http_calls.h"

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <netdb.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <list>
#include <memory>
#include <vector>

#include "client/cpp/address.h"
#include "core/base/status.h"
#include "core/tensor/packed_strings.h"
#include "core/tensor/shape.h"
#include "wire/http/connection.h"
#include "wire/http/inference_json.h"
#include "wire/inference_types.h"

namespace tensorops::load {
namespace {

using OnResult = std::function<void(const ResultOf<VersionedResult>&)>;

absl::StatusOr<wire::MessageWriter> WriteInputs(const ByName<Tensor>& inputs) {
  http::InferenceBody body;
  for (const auto& [name, tensor] : inputs) {
    ASSIGN_OR_RETURN(std::string datatype, wire::InferenceTypeName(tensor.dtype()));
    wire::MessageWriter::Piece contents = {tensor.bytes(), nullptr};
    if (tensor.dtype() == DType::kString) {
      const auto packed = std::make_shared<std::string>();
      AppendStrings(*packed, tensor.values<std::string_view>());
      contents = {*packed, packed};
    }
    body.inputs.push_back({name, std::move(datatype), tensor.shape(), {}, std::move(contents)});
  }
  Budget unlimited;
  ASSIGN_OR_RETURN(http::WrittenBody written, http::WriteInferenceBody(body, unlimited));
  return std::move(written.bytes);
}

absl::StatusOr<Tensor> ToTensor(const http::InferenceTensor& output) {
  ASSIGN_OR_RETURN(const DType dtype, wire::DTypeOfInferenceName(output.datatype));
  if (!output.contents) return InvalidArgument("output {} has no data", Quoted(output.name));
  const auto& [bytes, owner] = *output.contents;
  if (dtype != DType::kString) return Tensor::FromBytes(dtype, output.shape, bytes, owner);
  ASSIGN_OR_RETURN(const size_t size, CountElements(output.shape));
  TensorBuilder strings(dtype, output.shape, size);
  ReadStrings(bytes, strings.values<std::string_view>());
  return std::move(strings).Finish(owner);
}

absl::Status FailureOf(const http::Message& response) {
  const std::string message =
      fmt::format("HTTP {}: {}", response.status, response.body.substr(0, 500));
  const Reason reason = ReasonFromName(response.Header("tensorops-reason").value_or(""));
  if (reason != Reason::kUnspecified) return MakeStatus(reason, message);
  static const std::map<int, absl::StatusCode> codes = {
      {400, absl::StatusCode::kInvalidArgument},  {401, absl::StatusCode::kUnauthenticated},
      {403, absl::StatusCode::kPermissionDenied}, {404, absl::StatusCode::kNotFound},
      {408, absl::StatusCode::kDeadlineExceeded}, {503, absl::StatusCode::kUnavailable}};
  const auto code = codes.find(response.status);
  return {code == codes.end() ? absl::StatusCode::kUnknown : code->second, message};
}

absl::StatusOr<VersionedResult> ReadResult(const http::Message& response) {
  if (response.status != 200) return FailureOf(response);
  Budget unlimited;
  ASSIGN_OR_RETURN(const http::InferenceBody body,
                   http::ReadInferenceBody({response.body, nullptr}, std::nullopt, unlimited));
  VersionedResult result;
  if (!absl::SimpleAtoi(body.model_version, &result.version)) result.version = 0;
  for (const http::InferenceTensor& output : body.outputs) {
    ASSIGN_OR_RETURN(result.outputs[output.name], ToTensor(output));
  }
  for (const auto& [name, parameter] : body.parameters) {
    std::string_view map = name;
    const std::string* const text = std::get_if<std::string>(&parameter);
    if (uint64_t id = 0; text != nullptr && absl::ConsumePrefix(&map, "map_id_string.") &&
                         absl::SimpleAtoi(*text, &id)) {
      result.map_ids.emplace(map, id);
    }
  }
  return result;
}

using TlsContext = std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)>;

// Calls `use` with each certificate and key in the text.
void ForEachPem(const std::string& text, absl::FunctionRef<void(const X509_INFO&)> use) {
  BIO* const source = BIO_new_mem_buf(text.data(), static_cast<int>(text.size()));
  STACK_OF(X509_INFO)* const items = PEM_X509_INFO_read_bio(source, nullptr, nullptr, nullptr);
  for (int i = 0; i < sk_X509_INFO_num(items); ++i) use(*sk_X509_INFO_value(items, i));
  sk_X509_INFO_pop_free(items, X509_INFO_free);
  BIO_free(source);
}

// Text that does not parse shows as a failed handshake.
TlsContext MakeTlsContext(const ClientOptions::Tls& tls) {
  TlsContext owner(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  SSL_CTX* const context = owner.get();
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  if (tls.root_certificates.empty()) {
    SSL_CTX_load_verify_file(context, http::kSystemAuthoritiesFile);
  }
  ForEachPem(tls.root_certificates, [&](const X509_INFO& item) {
    if (item.x509 != nullptr) X509_STORE_add_cert(SSL_CTX_get_cert_store(context), item.x509);
  });
  ForEachPem(tls.certificate_chain, [&](const X509_INFO& item) {
    if (item.x509 == nullptr) return;
    SSL_CTX_get0_certificate(context) == nullptr ? SSL_CTX_use_certificate(context, item.x509)
                                                 : SSL_CTX_add1_chain_cert(context, item.x509);
  });
  ForEachPem(tls.private_key, [&](const X509_INFO& item) {
    if (item.x_pkey != nullptr) SSL_CTX_use_PrivateKey(context, item.x_pkey->dec_pkey);
  });
  return owner;
}

class HttpCaller {
 public:
  using Address = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

  HttpCaller(const std::string& address, const std::string& host, Address resolved,
             const ClientOptions& options)
      : address_(address),
        resolved_(std::move(resolved)),
        timeout_(absl::ToChronoNanoseconds(options.timeout)),
        headers_("Host: " + address + "\r\nContent-Type: application/json\r\n" +
                 (options.token.empty() ? "" : "Authorization: Bearer " + options.token + "\r\n")) {
    if (!options.tls) return;
    tls_ = MakeTlsContext(*options.tls);
    server_name_ = options.tls->server_name.empty() ? host : options.tls->server_name;
  }

  ~HttpCaller() {
    loop_.Stop();
    idle_.clear();
  }

  // Thread-safe.
  void Run(const std::string& name, int64_t version, const ByName<Tensor>& inputs, OnResult done) {
    absl::StatusOr<wire::MessageWriter> request = WriteRequest(name, version, inputs);
    loop_.Post([this, request = std::move(request), done = std::move(done)]() mutable {
      if (!request.ok()) return done(request.status());
      const auto call = calls_.insert(
          calls_.end(), {std::move(*request).Finish(), std::move(done), Clock::now()});
      if (idle_.empty()) return Connect(call);
      call->connection = std::move(idle_.back());
      idle_.pop_back();
      Send(call);
    });
  }

 private:
  struct Call {
    std::vector<wire::MessageWriter::Piece> request;
    OnResult done;
    Clock::time_point start;
    std::shared_ptr<http::Connection> connection = {};
  };
  using CallPlace = std::list<Call>::iterator;

  absl::StatusOr<wire::MessageWriter> WriteRequest(const std::string& name, int64_t version,
                                                   const ByName<Tensor>& inputs) const {
    ASSIGN_OR_RETURN(wire::MessageWriter body, WriteInputs(inputs));
    wire::MessageWriter request;
    request.AddEncoded(fmt::format(
        "POST /v2/models/{}{}/infer HTTP/1.1\r\n{}Content-Length: {}\r\n\r\n", name,
        version == 0 ? "" : fmt::format("/versions/{}", version), headers_, body.size()));
    request.Append(std::move(body));
    return request;
  }

  // Gives what follows an operation: `next`, or the call's failure.
  http::Connection::Done Then(CallPlace call, void (HttpCaller::*next)(CallPlace)) {
    return [this, call, next](const absl::Status& status) {
      if (status.ok()) return (this->*next)(call);
      End(call, absl::IsCancelled(status) ? absl::DeadlineExceededError("Deadline Exceeded")
                                          : WithContext(address_, status));
    };
  }

  void Connect(CallPlace call) {
    SSL* const tls = tls_ == nullptr ? nullptr : SSL_new(tls_.get());
    if (tls != nullptr) {
      SSL_set1_host(tls, server_name_.c_str());
      SSL_ctrl(tls, SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name, server_name_.data());
    }
    call->connection = http::Connection::Dial(loop_, *resolved_->ai_addr, resolved_->ai_addrlen,
                                              tls, Then(call, &HttpCaller::Send));
  }

  void Send(CallPlace call) {
    call->connection->Write(std::move(call->request), Then(call, &HttpCaller::ReadHead));
  }

  void ReadHead(CallPlace call) { call->connection->ReadHead(Then(call, &HttpCaller::ReadBody)); }

  void ReadBody(CallPlace call) {
    call->connection->ReadBody(absl::OkStatus, Then(call, &HttpCaller::Decode));
  }

  void Decode(CallPlace call) {
    const http::Message& response = call->connection->message();
    if (response.keeps_alive) idle_.push_back(call->connection);
    End(call, ReadResult(response));
  }

  void End(CallPlace call, const ResultOf<VersionedResult>& result) {
    const OnResult done = std::move(call->done);
    calls_.erase(call);
    done(result);
  }

  void EndLateCalls() {
    for (Call& call : calls_) {
      if (Clock::now() - call.start > timeout_) call.connection->Interrupt();
    }
  }

  const std::string address_;
  const Address resolved_;
  const std::chrono::nanoseconds timeout_;
  const std::string headers_;
  TlsContext tls_{nullptr, SSL_CTX_free};
  std::string server_name_;
  // For the loop's thread.
  std::list<Call> calls_;
  std::vector<std::shared_ptr<http::Connection>> idle_;
  http::EventLoop loop_{"http", std::chrono::milliseconds(20), [this] { EndLateCalls(); }};
};

}  // namespace

absl::StatusOr<RunNamed> RunByHttp(const std::string& address, const ClientOptions& options) {
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (colon == address.npos ||
      getaddrinfo(host.c_str(), address.substr(colon + 1).c_str(), &hints, &found) != 0) {
    return InvalidArgument("--http is {}, but needs to be HOST:PORT, with a host that resolves",
                           Quoted(address));
  }
  HttpCaller::Address resolved(found, freeaddrinfo);
  if (!options.token.empty() && !options.tls && !options.allow_plaintext_tokens &&
      !client_internal::IsLocalAddress(address)) {
    return InvalidArgument(
        "the token would go to {} unencrypted; use TLS, or --allow-plaintext-tokens", address);
  }
  const auto caller = std::make_shared<HttpCaller>(address, host, std::move(resolved), options);
  return [caller](const AsyncClient&, const std::string& name, int64_t version,
                  const ByName<Tensor>& inputs,
                  OnResult done) { caller->Run(name, version, inputs, std::move(done)); };
}

}  // namespace tensorops::load
