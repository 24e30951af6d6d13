#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <string_view>

#include "server/calls/translator.h"
#include "wire/http/inference_json.h"
#include "wire/http/message_reader.h"

namespace tensorops::server {

// One request to the Open Inference Protocol's HTTP API, as a call of its gRPC method.
class HttpExchange final : public Translator {
 public:
  // Takes what it needs of the request's head.
  explicit HttpExchange(const http::Message& request);

  // As Method::path() gives it. Empty if the request names no method.
  const std::string& path() const { return path_; }
  bool takes_body() const;
  // Why the request cannot be served, whatever its body.
  const absl::Status& refusal() const { return refusal_; }
  // For a failure that has a more exact HTTP status than its code would give.
  absl::Status Refuse(int http_status, absl::Status failure);

  // The body is one piece.
  absl::StatusOr<wire::MessageWriter> ToRequest(const wire::ReceivedBytes& received,
                                                Budget& budget) override;
  absl::StatusOr<wire::MessageWriter> FromReply(const wire::ReceivedBytes& reply,
                                                Budget& budget) override;

  // The whole response, for the call's status and what FromReply gave.
  wire::MessageWriter Respond(const absl::Status& status, std::optional<wire::MessageWriter> body,
                              bool keeps_alive) const;

 private:
  void FindMethod(const http::Message& request);
  absl::StatusOr<wire::MessageWriter> ToInferRequest(const wire::MessageWriter::Piece& body,
                                                     Budget& budget);
  absl::StatusOr<wire::MessageWriter> FromInferReply(const wire::ReceivedBytes& reply,
                                                     Budget& budget);

  std::string method_;
  std::string path_;
  std::string model_;
  std::string version_;
  std::optional<std::string> request_json_length_;
  const bool wants_body_;
  absl::Status refusal_;

  // Which outputs follow the JSON, if they are asked for by name, and otherwise.
  ByName<bool> is_binary_;
  bool is_binary_by_default_ = false;

  // The HTTP status of one outcome.
  std::pair<absl::Status, int> exact_status_ = {absl::OkStatus(), 200};
  std::optional<size_t> reply_json_length_;
};

}  // namespace tensorops::server
