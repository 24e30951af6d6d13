#pragma once

#include <absl/status/statusor.h>
#include <sys/socket.h>

#include <functional>
#include <memory>
#include <vector>

#include "wire/http/event_loop.h"
#include "wire/http/message_reader.h"
#include "wire/message_writer.h"

struct ssl_st;

namespace tensorops::http {

// The OpenSSL that we carry does not know where the system keeps its certificate authorities.
constexpr char kSystemAuthoritiesFile[] = "/etc/ssl/certs/ca-certificates.crt";

// Messages over one socket, with TLS or without. It is only for its loop's thread, and one
// operation is in flight at a time. Each ends later, on that thread; it is UNAVAILABLE if the peer
// has gone.
class Connection {
 public:
  using Done = std::function<void(const absl::Status&)>;

  // These take over `tls`, which may be null. The first takes over a socket that has been accepted,
  // and reads requests. The second reads responses.
  static std::shared_ptr<Connection> Adopt(EventLoop& loop, int socket, ssl_st* tls);
  static std::shared_ptr<Connection> Dial(EventLoop& loop, const sockaddr& address, socklen_t size,
                                          ssl_st* tls, Done connected);
  virtual ~Connection() = default;

  // Begins the next message, and reads as far as its body.
  virtual void ReadHead(Done done) = 0;
  // Reads the rest. A failure from `may_go_on`, which is asked before each wait, ends the reading.
  virtual void ReadBody(std::function<absl::Status()> may_go_on, Done done) = 0;
  virtual void Write(std::vector<wire::MessageWriter::Piece> pieces, Done done) = 0;
  // Ends the operation in flight with CANCELLED, unless it ends first. A write may still follow.
  virtual void Interrupt() = 0;

  // These are about the message that ReadHead began.
  virtual Message& message() = 0;
  virtual bool has_begun() const = 0;
  virtual bool is_complete() const = 0;

  virtual int socket() = 0;
};

}  // namespace tensorops::http
