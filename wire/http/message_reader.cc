#include "wire/http/message_reader.h"

#include <absl/strings/match.h>
#include <boost/beast/http/basic_parser.hpp>

#include "core/base/status.h"

namespace tensorops::http {
namespace {

namespace beast = boost::beast;
using beast::error_code;

template <bool kIsRequest>
class BeastReader final : public MessageReader, private beast::http::basic_parser<kIsRequest> {
 public:
  BeastReader() {
    this->header_limit(kMostHeadBytes);
    // The caller sees the body grow, and has its own limits.
    this->body_limit(boost::none);
  }

  absl::StatusOr<size_t> Take(std::string_view bytes) override {
    error_code error;
    const size_t used = this->put(boost::asio::const_buffer(bytes.data(), bytes.size()), error);
    if (this->is_header_done()) message.keeps_alive = this->keep_alive();
    // Beast would wait for the end of a chunk's own header, however long that is.
    const bool is_stuck =
        error == beast::http::error::need_more && bytes.size() - used > kMostHeadBytes;
    if (is_stuck || error == beast::http::error::header_limit) {
      return Error(Reason::kTooLarge, "the headers have over {} bytes", kMostHeadBytes);
    }
    if (!error || error == beast::http::error::need_more) return used;
    return InvalidArgument("this is not HTTP/1.1: {}", error.message());
  }

  bool has_head() const override { return this->is_header_done(); }
  bool is_complete() const override { return this->is_done(); }

 private:
  void on_request_impl(beast::http::verb, beast::string_view method, beast::string_view target, int,
                       error_code&) override {
    message.method = method;
    message.target = target;
  }
  void on_response_impl(int status, beast::string_view, int, error_code&) override {
    message.status = status;
  }
  void on_field_impl(beast::http::field, beast::string_view name, beast::string_view value,
                     error_code&) override {
    message.headers.emplace_back(name, value);
  }
  void on_trailer_field_impl(beast::http::field, beast::string_view, beast::string_view,
                             error_code&) override {}
  void on_header_impl(error_code& error) override {
    if (const auto length = this->content_length()) message.content_length = *length;
    // A proxy could see this message end elsewhere, and take its body for the next request.
    if (message.Header("transfer-encoding") && !this->chunked()) {
      error = beast::http::error::bad_transfer_encoding;
    }
  }
  void on_body_init_impl(const boost::optional<uint64_t>&, error_code&) override {}
  size_t on_body_impl(beast::string_view bytes, error_code&) override {
    message.body.append(bytes.data(), bytes.size());
    return bytes.size();
  }
  void on_chunk_header_impl(uint64_t, beast::string_view, error_code&) override {}
  size_t on_chunk_body_impl(uint64_t, beast::string_view bytes, error_code& error) override {
    return on_body_impl(bytes, error);
  }
  void on_finish_impl(error_code&) override {}
};

}  // namespace

std::optional<std::string_view> Message::Header(std::string_view name) const {
  for (const auto& [its_name, value] : headers) {
    if (absl::EqualsIgnoreCase(its_name, name)) return value;
  }
  return std::nullopt;
}

std::unique_ptr<MessageReader> MessageReader::Create(Kind kind) {
  if (kind == Kind::kRequest) return std::make_unique<BeastReader<true>>();
  return std::make_unique<BeastReader<false>>();
}

}  // namespace tensorops::http
