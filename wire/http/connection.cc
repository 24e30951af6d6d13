#include "wire/http/connection.h"

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/write.hpp>

#include <optional>
#include <tuple>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::http {
namespace {

namespace asio = boost::asio;
using Protocol = asio::generic::stream_protocol;
using SystemError = boost::system::error_code;

// A connection that only ever has small messages keeps only the smaller buffer.
constexpr size_t kSmallRead = 8 * kKiB;
constexpr size_t kLargeRead = 128 * kKiB;

absl::Status ToStatus(SystemError error) {
  if (!error) return absl::OkStatus();
  return {error == asio::error::operation_aborted ? absl::StatusCode::kCancelled
                                                  : absl::StatusCode::kUnavailable,
          error.message()};
}

class AsioConnection final : public Connection,
                             public std::enable_shared_from_this<AsioConnection> {
 public:
  AsioConnection(EventLoop& loop, MessageReader::Kind kind, SSL* tls)
      : loop_(loop), kind_(kind), socket_(loop.context()) {
    if (tls != nullptr) tls_.emplace(socket_, tls);
  }

  void Adopt(int socket) {
    SystemError error;
    // The family matters only for naming addresses. After a failure, reading fails too.
    if (socket_.assign(Protocol(AF_UNSPEC, 0), socket, error)) close(socket);
  }

  void Dial(const Protocol::endpoint& peer, Done done) {
    socket_.async_connect(
        peer, [this, self = shared_from_this(), done = std::move(done)](SystemError error) {
          if (error) return done(ToStatus(error));
          std::ignore = socket_.set_option(asio::ip::tcp::no_delay(true), error);
          Handshake(asio::ssl::stream_base::client, done);
        });
  }

  void ReadHead(Done done) override {
    reader_ = MessageReader::Create(kind_);
    has_begun_ = first_ != end_;
    Begin(nullptr, std::move(done));
  }

  void ReadBody(std::function<absl::Status()> may_go_on, Done done) override {
    Begin(std::move(may_go_on), std::move(done));
  }

  void Write(std::vector<wire::MessageWriter::Piece> pieces, Done done) override {
    std::vector<asio::const_buffer> buffers;
    buffers.reserve(pieces.size());
    for (const auto& piece : pieces) buffers.emplace_back(piece.bytes.data(), piece.bytes.size());
    interrupted_ = false;
    Transferred written = [this, self = shared_from_this(), pieces = std::move(pieces),
                           done = std::move(done)](SystemError error, size_t) {
      done(ToStatus(interrupted_ ? asio::error::operation_aborted : error));
    };
    // It is asked between the parts of a long write, where there may be nothing to cancel.
    const auto next_part = [this](SystemError error, size_t) -> size_t {
      return error || interrupted_ ? 0 : kMiB;
    };
    if (tls_) {
      asio::async_write(*tls_, buffers, next_part, std::move(written));
    } else {
      asio::async_write(socket_, buffers, next_part, std::move(written));
    }
  }

  void Interrupt() override {
    interrupted_ = true;
    SystemError ignored;
    std::ignore = socket_.cancel(ignored);
  }

  Message& message() override { return reader_->message; }
  bool has_begun() const override { return has_begun_; }
  bool is_complete() const override { return reader_->is_complete(); }
  int socket() override { return socket_.native_handle(); }

 private:
  using Transferred = std::function<void(SystemError, size_t)>;

  void Handshake(asio::ssl::stream_base::handshake_type side, const Done& done) {
    if (!tls_ || std::exchange(has_shaken_hands_, true)) return done(absl::OkStatus());
    tls_->async_handshake(
        side, [self = shared_from_this(), done](SystemError error) { done(ToStatus(error)); });
  }

  void Begin(std::function<absl::Status()> may_go_on, Done done) {
    may_go_on_ = std::move(may_go_on);
    done_ = std::move(done);
    interrupted_ = false;
    loop_.Post([this, self = shared_from_this()] {
      Handshake(asio::ssl::stream_base::server,
                [this](const absl::Status& status) { status.ok() ? Advance() : End(status); });
    });
  }

  // Parses what has arrived, and then ends the operation or waits for more.
  void Advance() {
    const auto is_done = [&] { return may_go_on_ ? reader_->is_complete() : reader_->has_head(); };
    while (!is_done() && first_ != end_) {
      const absl::StatusOr<size_t> used = reader_->Take({buffer_.data() + first_, end_ - first_});
      if (!used.ok()) return End(used.status());
      if (*used == 0) break;
      first_ += *used;
    }
    if (is_done()) return End(absl::OkStatus());
    if (interrupted_) return End(ToStatus(asio::error::operation_aborted));
    if (const absl::Status status = may_go_on_ ? may_go_on_() : absl::OkStatus(); !status.ok()) {
      return End(status);
    }
    ReadMore();
  }

  void ReadMore() {
    std::copy(buffer_.data() + first_, buffer_.data() + end_, buffer_.data());
    end_ -= std::exchange(first_, 0);
    const size_t room = message().body.size() > kSmallRead ? kLargeRead : kSmallRead;
    if (buffer_.size() < end_ + room) buffer_.resize(end_ + room);
    const asio::mutable_buffer space(buffer_.data() + end_, buffer_.size() - end_);
    Transferred received = [this, self = shared_from_this()](SystemError error, size_t size) {
      if (error) return End(ToStatus(error));
      has_begun_ = true;
      end_ += size;
      Advance();
    };
    if (tls_) {
      tls_->async_read_some(space, std::move(received));
    } else {
      socket_.async_read_some(space, std::move(received));
    }
  }

  void End(const absl::Status& status) {
    may_go_on_ = nullptr;
    std::exchange(done_, nullptr)(status);
  }

  EventLoop& loop_;
  const MessageReader::Kind kind_;
  Protocol::socket socket_;
  std::optional<asio::ssl::stream<Protocol::socket&>> tls_;
  bool has_shaken_hands_ = false;

  // What has arrived and is not parsed yet lies between the two offsets.
  std::vector<char> buffer_;
  size_t first_ = 0;
  size_t end_ = 0;
  std::unique_ptr<MessageReader> reader_;
  bool has_begun_ = false;

  // Null while the head is read.
  std::function<absl::Status()> may_go_on_;
  Done done_;
  bool interrupted_ = false;
};

}  // namespace

std::shared_ptr<Connection> Connection::Adopt(EventLoop& loop, int socket, SSL* tls) {
  const auto connection =
      std::make_shared<AsioConnection>(loop, MessageReader::Kind::kRequest, tls);
  connection->Adopt(socket);
  return connection;
}

std::shared_ptr<Connection> Connection::Dial(EventLoop& loop, const sockaddr& address,
                                             socklen_t size, SSL* tls, Done connected) {
  const auto connection =
      std::make_shared<AsioConnection>(loop, MessageReader::Kind::kResponse, tls);
  connection->Dial(Protocol::endpoint(&address, size), std::move(connected));
  return connection;
}

}  // namespace tensorops::http
