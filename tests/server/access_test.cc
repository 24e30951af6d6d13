#include <cstdlib>
#include <set>

#include "server/services/services.h"
#include "tests/server/test_server.h"

namespace tensorops {
namespace {

RawOptions Bearer(const std::string& token) { return {{{"authorization", "Bearer " + token}}}; }

class Access : public ::testing::Test {
 protected:
  // Writes NAME.key and NAME.pem, signed by `authority`, or by itself.
  void MakeCertificate(const std::string& name, const std::string& authority = "") {
    std::string command = fmt::format(
        "cd '{0}' && openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        "-subj /CN={1} -addext subjectAltName=IP:127.0.0.1 -keyout {1}.key -out {1}.pem "
        "2>/dev/null",
        files_.path(), name);
    if (!authority.empty()) command += fmt::format(" -CA {0}.pem -CAkey {0}.key", authority);
    ASSERT_EQ(std::system(command.c_str()), 0);
  }

  ClientOptions Tls(const std::string& authority, const std::string& identity = "") const {
    ClientOptions::Tls tls{ReadFile(files_ / authority + ".pem")};
    if (!identity.empty()) {
      tls.certificate_chain = ReadFile(files_ / identity + ".pem");
      tls.private_key = ReadFile(files_ / identity + ".key");
    }
    return {.tls = tls};
  }

  std::string TokensFlag(const std::string& text) {
    WriteFile(files_ / "tokens.new", text);
    std::filesystem::rename(files_ / "tokens.new", files_ / "tokens");
    return "--tokens=" + files_ / "tokens";
  }

  std::vector<std::string> TlsFlags() {
    MakeCertificate("ca");
    MakeCertificate("server", "ca");
    return {"--tls-cert=" + files_ / "server.pem", "--tls-key=" + files_ / "server.key"};
  }

  TempDir files_;
};

TEST_F(Access, EveryMethodButHealthNeedsARoleAndWritesNeedTheHigherOne) {
  const std::set<std::string> writes = {
      "EmptyTensorMap",  "TensorMapInsert",   "TensorMapErase", "BatchInsert", "BatchErase",
      "ImportMap",       "CopyMap",           "SwapMaps",       "DeleteMap",   "ApplyChanges",
      "PublishPipeline", "ActivatePipeline",  "DeletePipeline", "Restore",     "RollbackPipeline",
      "PrunePipeline",   "DiscardStagedMaps", "LoadTable",      "DeleteTable", "FindCheckKeys"};
  const std::set<std::string> health = {"Check", "Watch", "ServerLive", "ServerReady"};
  const std::set<std::string> predictions = {"RunPipeline",
                                             "ListPipelines",
                                             "ModelInfer",
                                             "ModelReady",
                                             "ModelMetadata",
                                             "ModelConfig",
                                             "SystemSharedMemoryRegister",
                                             "SystemSharedMemoryUnregister",
                                             "SystemSharedMemoryStatus",
                                             "CudaSharedMemoryUnregister",
                                             "CudaSharedMemoryStatus"};
  const TestServer server(
      {TokensFlag("predict secret-p\nread-only secret-r\nread-write secret-w\n"),
       "--log-level=debug"});
  for (const server::Method& method : server::AllMethods()) {
    SCOPED_TRACE(method.path());
    const std::string path = method.path().substr(1);
    // A malformed request tells whether the call got as far as being read.
    const auto code = [&](const RawOptions& options) {
      return CallWithBytes(server.address(), path, "\xff", options).status().code();
    };
    const Code stranger =
        health.contains(method.name) ? Code::kInvalidArgument : Code::kUnauthenticated;
    EXPECT_EQ(code({}), stranger);
    EXPECT_EQ(code(Bearer("secret-")), stranger);
    EXPECT_EQ(code({{{"authorization", "secret-w"}}}), stranger);
    const bool may_predict = health.contains(method.name) || predictions.contains(method.name);
    EXPECT_EQ(code(Bearer("secret-p")),
              may_predict ? Code::kInvalidArgument : Code::kPermissionDenied);
    EXPECT_EQ(code(Bearer("secret-r")),
              writes.contains(method.name) ? Code::kPermissionDenied : Code::kInvalidArgument);
    EXPECT_EQ(code(Bearer("secret-w")), Code::kInvalidArgument);
  }
  EXPECT_THAT(server.log(), HasSubstr("UNAUTHENTICATED"));
  EXPECT_THAT(server.log(), Not(HasSubstr("secret")));
}

TEST_F(Access, TheTokenFileIsReadAsPeopleSaveItAndReloads) {
  const TestServer server({TokensFlag("\xef\xbb\xbfread-only\tone  # the ranker\r\n\r\n# x\r\n")});
  const auto list = [&](const std::string& token) {
    return server.Call("MapService/ListMaps", "", Bearer(token));
  };
  EXPECT_OK(list("one"));
  TokensFlag("secret-without-role\n");
  ASSERT_TRUE(Eventually([&] { return server.log().find("line 1") != std::string::npos; }));
  EXPECT_OK(list("one"));
  EXPECT_THAT(server.log(), Not(HasSubstr("secret")));
  TokensFlag("read-only two");
  EXPECT_TRUE(Eventually([&] { return list("two").ok(); }));
  EXPECT_THAT(list("one"), Fails(Code::kUnauthenticated, "not valid"));
  TokensFlag("# read-only two");
  EXPECT_TRUE(Eventually([&] { return !list("two").ok(); }));
  EXPECT_THAT(list("two"), Fails(Code::kUnauthenticated, "not valid"));
  EXPECT_THAT(server.Call("MapService/ListMaps", ""), Fails(Code::kUnauthenticated, "needs"));
  TokensFlag("read-only three");
  EXPECT_TRUE(Eventually([&] { return list("three").ok(); }));

  for (const char* text : {"", "admin x", "read-only", "read-only x\nread-write x"}) {
    TestServer refused({TokensFlag(text)});
    EXPECT_EQ(refused.AwaitExit(), 1) << text;
    EXPECT_THAT(refused.log(), HasSubstr(files_ / "tokens"));
  }
}

TEST_F(Access, AnOpenAddressBeyondLoopbackIsRefused) {
  for (const std::string address : {"0.0.0.0:0", "[::]:0"}) {
    TestServer server({"--listen=" + address});
    EXPECT_EQ(server.AwaitExit(), 1);
    EXPECT_THAT(server.log(), HasSubstr("--allow-anonymous"));
    TestServer by_http({"--http-listen=" + address});
    EXPECT_EQ(by_http.AwaitExit(), 1);
    EXPECT_THAT(by_http.log(), HasSubstr("--http-listen " + address + " would let anyone"));
  }
  // Each gets past that check, and is stopped by the next one before it listens.
  for (const std::string& consent : {std::string("--allow-anonymous"), TokensFlag("read-only x"),
                                     "--tls-client-ca=" + files_ / "ca"}) {
    TestServer server({"--listen=0.0.0.0:0", consent, "--tls-cert=/absent", "--tls-key=/absent"});
    EXPECT_EQ(server.AwaitExit(), 1);
    EXPECT_THAT(server.log(), HasSubstr("--tls-cert /absent needs"));
  }
}

TEST_F(Access, TokensWithoutTlsBeyondLoopbackAreRefused) {
  // A server that gets past the check is stopped by its pipelines, before it listens.
  const auto log_of = [&](std::vector<std::string> flags) {
    flags.insert(flags.end(), {TokensFlag("read-only x"), "--pipelines=" + files_ / "absent"});
    TestServer server(flags);
    EXPECT_EQ(server.AwaitExit(), 1);
    return server.log();
  };
  for (const std::string listen : {"--listen=0.0.0.0:0", "--listen=[::]:0"}) {
    EXPECT_THAT(log_of({listen}), HasSubstr("--allow-plaintext-tokens"));
    EXPECT_THAT(log_of({listen, "--allow-anonymous"}), HasSubstr("--allow-plaintext-tokens"));
    EXPECT_THAT(log_of({listen, "--allow-plaintext-tokens"}), HasSubstr(files_ / "absent"));
  }
  EXPECT_THAT(log_of({"--listen=localhost:0"}), HasSubstr(files_ / "absent"));
}

TEST_F(Access, CertificatesRotateWithoutARestart) {
  TestServer server(TlsFlags());
  const Client connected = server.Connect(Tls("ca"));
  EXPECT_OK(connected.ListMaps());
  EXPECT_THAT(server.Connect().ListMaps(), Fails(Code::kUnavailable, ""));

  MakeCertificate("new-ca");
  MakeCertificate("next", "new-ca");
  EXPECT_THAT(server.Connect(Tls("new-ca")).ListMaps(), Fails(Code::kUnavailable, ""));
  // The files change one at a time, so for a while the key does not match.
  std::filesystem::rename(files_ / "next.key", files_ / "server.key");
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(2500);
  while (std::chrono::steady_clock::now() < end) ASSERT_OK(server.Connect(Tls("ca")).ListMaps());
  std::filesystem::rename(files_ / "next.pem", files_ / "server.pem");
  EXPECT_TRUE(Eventually([&] { return server.Connect(Tls("new-ca")).ListMaps().ok(); }));
  EXPECT_OK(connected.ListMaps());
}

TEST_F(Access, AClientCertificateGetsTheConfiguredRoleUnlessATokenComesWithIt) {
  std::vector<std::string> flags = TlsFlags();
  MakeCertificate("client", "ca");
  MakeCertificate("stranger");
  flags.push_back("--tls-client-ca=" + files_ / "ca.pem");
  flags.push_back(TokensFlag("read-write w"));
  const TestServer server(flags);
  EXPECT_THAT(server.Connect(Tls("ca")).ListMaps(), Fails(Code::kUnavailable, ""));
  EXPECT_THAT(server.Connect(Tls("ca", "stranger")).ListMaps(), Fails(Code::kUnavailable, ""));
  ClientOptions options = Tls("ca", "client");
  EXPECT_OK(server.Connect(options).ListMaps());
  EXPECT_THAT(server.Connect(options).EmptyTensorMap("m"), Fails(Code::kPermissionDenied, ""));
  options.token = "wrong";
  EXPECT_THAT(server.Connect(options).ListMaps(), Fails(Code::kUnauthenticated, ""));
  options.token = "w";
  EXPECT_OK(server.Connect(options).EmptyTensorMap("m"));

  flags.emplace_back("--client-cert-role=read-write");
  EXPECT_OK(TestServer(flags).Connect(Tls("ca", "client")).EmptyTensorMap("m"));
  flags.push_back("--tls-key=" + files_ / "client.key");
  TestServer mismatched(flags);
  EXPECT_EQ(mismatched.AwaitExit(), 1);
  EXPECT_THAT(mismatched.log(), HasSubstr("key of the certificate"));
}

TEST_F(Access, CallersTextStaysTextInLogs) {
  for (const std::string format : {"text", "json"}) {
    const TestServer server({"--log-level=debug", "--log-format=" + format});
    const absl::Status status =
        server.Connect().GetMap("x\"}\nforged\x1b[2J" + std::string(kMiB, 'y')).status();
    EXPECT_LT(status.message().size(), 300);
    ASSERT_TRUE(Eventually([&] { return server.log().find("forged") != std::string::npos; }));
    std::istringstream lines(server.log());
    for (std::string line; std::getline(lines, line);) {
      EXPECT_LT(line.size(), 600);
      EXPECT_THAT(line, ::testing::MatchesRegex(
                            format == "json"
                                ? R"(\{"time":"[^"]+","level":"[a-z]+","message":"([^"\\]|\\.)*"\})"
                                : "[0-9T:.-]+Z [a-z]+ [ -~]*"));
    }
  }
}

}  // namespace
}  // namespace tensorops
