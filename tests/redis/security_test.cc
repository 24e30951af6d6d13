#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <future>
#include <random>
#include <regex>
#include <set>

#include "core/redis/node.h"
#include "tests/redis/redis_process.h"
#include "tests/server/test_server.h"

namespace tensorops {
namespace {

using redis::ClientOptions;
using redis::Url;
using Words = std::vector<std::string>;

TEST(RedisUrl, IsASchemeAUserAHostAndAPortAndNoSecret) {
  EXPECT_EQ(Must(Url::Parse("redis://cache.local:7000")), Url({{"cache.local", 7000}}));
  EXPECT_EQ(Must(Url::Parse("redis://cache/")), Url({{"cache", 6379}}));
  EXPECT_EQ(Must(Url::Parse("rediss://app@[::1]:7000/0")), Url({{"::1", 7000}, "app", true}));
  EXPECT_EQ(Must(Url::Parse("redis://a@b.c%3a%2F@cache")), Url({{"cache", 6379}, "a@b.c:/"}));
  EXPECT_EQ(Must(Url::Parse("redis://[::1]")).address.text(), "[::1]:6379");
  for (const char* url :
       {"redis://", "redis://:1", "redis://a:0", "redis://a:65536", "redis:a", "redis://a:1/2",
        "redis://::1", "redis://a:1,b:2", "redis://a:b:1", "rediss://app@", "redisss://a:1"}) {
    EXPECT_THAT(Url::Parse(url), IsInvalid("redis://HOST:PORT")) << url;
  }
  for (const char* url : {"redis://:secret@a:1", "rediss://app:secret@a", "redis://app:se@cret@a",
                          "redis://a:1?password=secret", "redis:app:secret@a"}) {
    EXPECT_THAT(Url::Parse(url), IsInvalid("--redis-password-file")) << url;
  }
  for (const char* url : {"redis://%@a", "redis://%4@a", "redis://%4g@a", "redis://%-1@a"}) {
    EXPECT_THAT(Url::Parse(url), IsInvalid("two hex digits")) << url;
  }
}

TEST(RedisUrl, AnyUserSurvivesPercentEncoding) {
  std::mt19937 random(1);
  for (int i = 0; i < 1000; ++i) {
    std::string user;
    std::string encoded;
    for (size_t left = random() % 8; left > 0; --left) {
      const auto byte = static_cast<uint8_t>(random());
      user += static_cast<char>(byte);
      encoded += absl::ascii_isalnum(byte) ? user.substr(user.size() - 1)
                                           : fmt::format("%{:02X}", unsigned{byte});
    }
    EXPECT_EQ(Must(Url::Parse("rediss://" + encoded + "@a:1")), Url({{"a", 1}, user, true}));
  }
}

// The command in the manual, for the password "sesame".
Words DocumentedAcl() {
  const std::string page = ReadFile(TENSOROPS_SOURCE "/docs/redis.md");
  const size_t start = page.find("ACL SETUSER tensorops reset");
  Words words = absl::StrSplit(page.substr(start, page.find("```", start) - start),
                               absl::ByAnyChar(" \n"), absl::SkipEmpty());
  std::replace(words.begin(), words.end(), std::string(">PASSWORD"), std::string(">sesame"));
  return words;
}

// No run of a few seconds reaches every command, nor shows that one is never needed.
TEST(RedisAcl, AllowsJustTheCommandsThatTheSourcesName) {
  std::set<std::string> allowed = {"auth"};
  for (const std::string& word : DocumentedAcl()) {
    if (word.starts_with('+')) allowed.insert(word.substr(1));
  }
  const std::regex command(
      R"re((?:call\(|\{)['"](CLUSTER|MEMORY)['"], ['"]([A-Z]+)|call\('([A-Z]+)'|\{"([A-Z]+)"[,}])re");
  std::set<std::string> named;
  for (const auto& file : std::filesystem::recursive_directory_iterator(TENSOROPS_SOURCE "/core")) {
    if (!file.is_regular_file() || file.path().parent_path().filename() != "redis") continue;
    const std::string text = ReadFile(file.path());
    for (std::sregex_iterator it(text.begin(), text.end(), command), end; it != end; ++it) {
      named.insert(absl::AsciiStrToLower(it->format((*it)[1].matched ? "$1|$2" : "$3$4")));
    }
  }
  EXPECT_EQ(named, allowed);
}

class RedisTls : public ::testing::Test {
 protected:
  void SetUp() override {
    MakeCertificate("ca", "/CN=ca");
    MakeCertificate("other-ca", "/CN=other");
  }

  // Writes NAME.key and NAME.pem.
  void MakeCertificate(const std::string& name, const std::string& subject,
                       const std::string& more = "") const {
    const std::string command = fmt::format(
        "cd '{0}' && openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        "-subj {2} -keyout {1}.key -out {1}.pem {3} 2>/dev/null",
        files_.path(), name, subject, more);
    ASSERT_EQ(std::system(command.c_str()), 0);
  }

  // For its next connections. Without alternative names, the common name is 127.0.0.1.
  void Certify(const RedisProcess& redis, const std::string& names,
               const std::string& authority = "ca") {
    const std::string name = std::to_string(++certificates_);
    MakeCertificate(name, "/CN=127.0.0.1",
                    fmt::format("-CA {0}.pem -CAkey {0}.key {1}", authority,
                                names.empty() ? "" : "-addext 'subjectAltName=" + names + "'"));
    redis.Ask({"CONFIG", "SET", "tls-cert-file", files_ / name + ".pem", "tls-key-file",
               files_ / name + ".key", "tls-ca-cert-file", files_ / "ca.pem", "tls-auth-clients",
               "no"});
  }

  // Gives the new port. The plain one stays, for the test's own commands.
  uint16_t OpenTlsPort(const RedisProcess& redis, const std::string& names) {
    Certify(redis, names);
    std::random_device entropy;
    for (int attempt = 0;; ++attempt) {
      const uint16_t port = std::uniform_int_distribution<uint16_t>(10'000, 10'999)(entropy);
      try {
        redis.Ask({"CONFIG", "SET", "tls-port", std::to_string(port)});
        return port;
      } catch (const std::runtime_error&) {
        if (attempt == 10) throw;
      }
    }
  }

  ClientOptions Options(const std::string& host, uint16_t port) const {
    const auto trusted = Must(redis::Authorities::FromPem(ReadFile(files_ / "ca.pem")));
    return {.address = {host, port},
            .authorities = [trusted] { return trusted; },
            .timeout = std::chrono::seconds(30)};
  }

  // As the documented user.
  Words Flags(const std::string& url) const {
    WriteFile(files_ / "password", "sesame\n");
    Words flags = {"--store=" + url, "--redis-password-file=" + files_ / "password",
                   "--redis-timeout=30", "--metrics-listen=off", "--redis-allow-volatile"};
    if (url.starts_with("rediss")) flags.push_back("--redis-ca-cert=" + files_ / "ca.pem");
    return flags;
  }

  TempDir files_;
  int certificates_ = 0;
};

// Of the configured host, unless another is given.
absl::Status Probe(const ClientOptions& options, const std::string& host = "",
                   const OpContext& context = {}) {
  const redis::Address node{host.empty() ? options.address.host : host, options.address.port};
  redis::Exchange exchange(std::make_shared<redis::Node>(node, options), redis::Purpose::kProbe);
  exchange.Add({{"INFO"}, redis::kAnySlot});
  redis::Exchange::RunAll(context, {&exchange, 1});
  return exchange.status();
}

void UseEveryKindOfCall(const TestServer& server) {
  const Client client = server.Connect();
  ASSERT_OK(LoadTable(client, "live", 500, 2, 1));
  ASSERT_OK(client.CopyMap("live", "next"));
  ASSERT_OK(client.SwapMaps({{"next", "live"}}));
  EXPECT_EQ(Must(client.BatchErase("live", KeyRange(0, 100))), 100);
  EXPECT_EQ(ExportedRows(client, "live"), 400);

  ASSERT_OK(
      client.ApplyChanges({{.map_name = "live", .erase_keys = KeyRange(100, 1)}}, {.position = 7}));
  const MapEntries rows = Filled(0, 100, 2, 5);
  ASSERT_OK(client.BatchInsert("live", rows.keys, rows.values));
  EXPECT_EQ(Must(client.BatchLookup("live", rows.keys)).values, rows.values);
  EXPECT_EQ(Must(client.GetMap("live")).position, 7);
  EXPECT_EQ(ExportedRows(client, "live"), 499);

  // Many records, and more than the sockets hold at once.
  std::string noise(12 * kMiB, 0);
  std::generate(noise.begin(), noise.end(), std::minstd_rand(1));
  const Tensor words = Tensor::Vector<std::string_view>({"", noise});
  ASSERT_OK(client.EmptyTensorMap("words"));
  ASSERT_OK(client.TensorMapInsert("words", Tensor::Scalar(1), words));
  EXPECT_TRUE(Must(client.TensorMapLookup("words", Tensor::Scalar(1))) == words);

  ASSERT_OK(client.EmptyTensorMap("brief", FloatRows(2), {.time_to_live = absl::Milliseconds(1)}));
  ASSERT_OK(client.BatchInsert("brief", rows.keys, rows.values));
  EXPECT_TRUE(Eventually([&] { return Must(client.GetMap("brief")).size == 0; }));

  const auto pipeline = Must(PipelineSpec::Parse(
      R"(steps { name: "s" tensor_map_lookup { map_name: "live" key { dtype: DT_INT64 int64_val: 1 } } }
         outputs { key: "o" value { reference: "s.value" } })",
      PipelineSpec::Format::kText));
  ASSERT_OK(client.PublishPipeline("one", pipeline));
  EXPECT_OK(client.RunPipeline("one", {}));
  ASSERT_OK(client.DeletePipeline("one"));
  for (const MapInfo& info : Must(client.ListMaps())) ASSERT_OK(client.DeleteMap(info.name));
}

// Redis keeps each refusal, also those that a server's background work would pass over.
void ExpectNoRefusal(const RedisProcess& redis) {
  EXPECT_THAT(redis.AskAll({"ACL", "LOG"}), ::testing::IsEmpty());
}

TEST_F(RedisTls, TheDocumentedAclSufficesForAPrimaryWithAReplica) {
  const RedisProcess primary;
  const RedisProcess replica(ReplicaOf(primary));
  primary.AwaitReplica();
  primary.Ask(DocumentedAcl());
  const uint16_t port = OpenTlsPort(primary, "DNS:localhost");
  const TestServer server(Flags(fmt::format("rediss://tens%6Frops@localhost:{}", port)));
  // A shard under the key that an earlier release gave it, which its first use renames.
  ASSERT_OK(server.Connect().EmptyTensorMap("old"));
  const std::string shard = primary.Ask({"KEYS", "*:0:logged"});
  primary.Ask({"RENAME", shard, shard.substr(0, shard.rfind(':'))});
  UseEveryKindOfCall(server);
  ExpectNoRefusal(primary);
  EXPECT_TRUE(primary.Says({"CLIENT", "LIST"}, "user=tensorops"));
  for (const char* command : {"wait", "hscan", "xadd", "renamenx"}) {
    EXPECT_TRUE(primary.Says({"INFO", "commandstats"}, fmt::format("cmdstat_{}:", command)));
  }
  EXPECT_THAT(server.log(), Not(HasSubstr("sesame")));
}

TEST_F(RedisTls, AClusterMayAnnounceAddressesOrNamesAndNeedsOnlyTheDocumentedAcl) {
  RedisCluster cluster;
  const std::deque<RedisProcess>& nodes = cluster.nodes();
  Words ports;
  for (const RedisProcess& node : nodes) {
    node.Ask(DocumentedAcl());
    ports.push_back(std::to_string(OpenTlsPort(node, "DNS:localhost")));
    node.Ask({"CONFIG", "SET", "cluster-announce-port", ports.back(), "cluster-announce-hostname",
              "localhost", "cluster-node-timeout", "2000"});
  }
  for (const RedisProcess& node : nodes) {
    for (const std::string& port : ports) {
      Await("the announcements", [&] {
        const std::regex entry(":" + port + "@[0-9]+,localhost");
        return std::regex_search(node.Ask({"CLUSTER", "NODES"}), entry);
      });
    }
  }
  for (const RedisProcess& node : nodes)
    node.Ask({"CONFIG", "SET", "cluster-node-timeout", "60000"});
  cluster.AwaitCalm();

  // Addresses, which the certificates lack.
  const TestServer server(Flags("rediss://tensorops@localhost:" + ports[0]));
  ASSERT_OK(LoadTable(server.Connect(), "moving", 1000, 1, 1));
  const std::string shard = nodes[0].Ask({"KEYS", "tensorops:{[0-9]*"});
  const std::string slot = nodes[0].Ask({"CLUSTER", "KEYSLOT", shard});
  const std::string target = nodes[1].Ask({"CLUSTER", "MYID"});
  nodes[1].Ask({"CLUSTER", "SETSLOT", slot, "IMPORTING", nodes[0].Ask({"CLUSTER", "MYID"})});
  nodes[0].Ask({"CLUSTER", "SETSLOT", slot, "MIGRATING", target});
  nodes[0].Ask({"MIGRATE", "127.0.0.1", std::to_string(nodes[1].port()), shard, "0", "30000"});
  EXPECT_OK(server.Connect().BatchLookup("moving", KeyRange(0, 1000)));
  EXPECT_TRUE(nodes[1].Says({"INFO", "commandstats"}, "cmdstat_asking:"));
  for (const int i : {1, 0, 2}) nodes[i].Ask({"CLUSTER", "SETSLOT", slot, "NODE", target});
  UseEveryKindOfCall(server);

  // Names, of which only the configured node's certificate has the configured one too.
  Certify(nodes[0], "DNS:localhost,IP:127.0.0.1");
  for (const RedisProcess& node : nodes) {
    node.Ask({"CONFIG", "SET", "cluster-preferred-endpoint-type", "hostname"});
  }
  const TestServer by_address(Flags("rediss://tensorops@127.0.0.1:" + ports[0]));
  EXPECT_OK(LoadTable(by_address.Connect(), "named", 1000, 1, 1));
  for (const RedisProcess& node : nodes) ExpectNoRefusal(node);
}

TEST_F(RedisTls, ACertificateHasToBeForTheNodeOrTheConfiguredHost) {
  const RedisProcess redis;
  const uint16_t port = OpenTlsPort(redis, "");
  const struct {
    std::string configured, node, names, not_for;
  } cases[] = {
      {"127.0.0.1", "127.0.0.1", "IP:127.0.0.1", ""},
      {"127.0.0.1", "127.0.0.1", "", ""},
      {"127.0.0.1", "127.0.0.1", "DNS:localhost,DNS:127.0.0.1", "127.0.0.1"},
      {"127.0.0.2", "127.0.0.1", "IP:127.0.0.1", ""},
      {"127.0.0.2", "127.0.0.1", "IP:127.0.0.2", ""},
      {"127.0.0.2", "127.0.0.1", "IP:127.0.0.3", "127.0.0.1 or 127.0.0.2"},
      {"a.cache.test.", "127.0.0.1", "DNS:*.cache.test", ""},
      {"a.b.cache.test", "127.0.0.1", "DNS:*.cache.test", "a.b.cache.test"},
      {"a.cache.test", "127.0.0.1", "IP:127.0.0.1", "a.cache.test"},
      {"a.cache.test", "localhost", "DNS:localhost", ""},
      {"a.cache.test", "localhost", "DNS:a.cache.test,IP:127.0.0.1", "localhost"},
  };
  for (const auto& [configured, node, names, not_for] : cases) {
    SCOPED_TRACE(fmt::format("{} {} {}", configured, node, names));
    Certify(redis, names);
    // The configured host is only compared: nothing resolves it or connects to it.
    const absl::Status status = Probe(Options(configured, port), node);
    if (not_for.empty()) {
      EXPECT_OK(status);
    } else {
      EXPECT_THAT(status, Fails(Code::kUnauthenticated, "is not for " + not_for));
    }
  }
}

TEST_F(RedisTls, AMistakeInTheSettingsEndsTheServerAndIsNamed) {
  const RedisProcess redis;
  redis.Ask(DocumentedAcl());
  const uint16_t port = OpenTlsPort(redis, "IP:127.0.0.1");
  const std::string store = fmt::format("--store=rediss://127.0.0.1:{}", port);
  const auto ca_flag = [&](const std::string& name) { return "--redis-ca-cert=" + files_ / name; };
  const auto expect_refusal = [&](Words flags, const std::string& why) {
    flags.emplace_back("--metrics-listen=off");
    TestServer server(flags, {"TENSOROPS_REDIS_PASSWORD=shut sesame"});
    EXPECT_EQ(server.AwaitExit(), 1);
    EXPECT_THAT(server.log(), HasSubstr(why));
    EXPECT_THAT(server.log(), Not(HasSubstr("sesame")));
  };
  const std::string pem = ReadFile(files_ / "ca.pem");
  WriteFile(files_ / "cut.pem", pem + pem.substr(0, 100));
  expect_refusal({store}, "cannot be trusted: self-signed certificate in certificate chain");
  expect_refusal({store, ca_flag("other-ca.pem")}, "cannot be trusted");
  expect_refusal({fmt::format("--store=rediss://localhost:{}", port), ca_flag("ca.pem")},
                 "is not for localhost");
  expect_refusal({store, ca_flag("absent.pem")}, "cannot read --redis-ca-cert");
  expect_refusal({store, ca_flag("ca.key")}, "needs to hold whole certificates");
  expect_refusal({store, ca_flag("cut.pem")}, "needs to hold whole certificates");
  expect_refusal({"--store=" + redis.url(), ca_flag("ca.pem")}, "start with rediss://");
  EXPECT_FALSE(redis.Says({"INFO", "commandstats"}, "cmdstat_auth:"));
  expect_refusal({fmt::format("--store=rediss://tensorops@127.0.0.1:{}", port), ca_flag("ca.pem")},
                 "refuses the user");

  const TestServer trusting({store, "--metrics-listen=off"},
                            {"SSL_CERT_FILE=" + files_ / "ca.pem"});
  EXPECT_OK(trusting.Connect().ListMaps());
  const std::string saved = "\xef\xbb\xbf# Both\n" + ReadFile(files_ / "other-ca.pem") + "\n" + pem;
  WriteFile(files_ / "saved.pem", std::regex_replace(saved, std::regex("\n"), "\r\n"));
  EXPECT_OK(TestServer({store, ca_flag("saved.pem")}).Connect().ListMaps());
}

TEST_F(RedisTls, APortThatSpeaksSomethingElseGetsAdvice) {
  const RedisProcess redis;
  const uint16_t port = OpenTlsPort(redis, "IP:127.0.0.1");
  ClientOptions plain_port = Options("127.0.0.1", redis.port());
  plain_port.timeout = std::chrono::milliseconds(300);
  EXPECT_THAT(Probe(plain_port), Fails(Reason::kStoreUnavailable, "no TLS, use redis://"));
  EXPECT_THAT(Probe({.address = {"127.0.0.1", port}, .timeout = std::chrono::seconds(30)}),
              Fails(Reason::kStoreUnavailable, "only TLS, use rediss://"));

  const ClientOptions options = Options("127.0.0.1", port);
  for (const char* version : {"TLSv1.2", "TLSv1.3"}) {
    redis.Ask({"CONFIG", "SET", "tls-protocols", version, "tls-auth-clients", "optional"});
    EXPECT_OK(Probe(options));
    redis.Ask({"CONFIG", "SET", "tls-auth-clients", "yes"});
    EXPECT_THAT(Probe(options), Fails(Reason::kStoreUnavailable, "tls-auth-clients"));
  }
  redis.Ask({"CONFIG", "SET", "tls-protocols", "TLSv1.1", "tls-auth-clients", "no"});
  EXPECT_THAT(Probe(options), Fails(Reason::kStoreUnavailable, "needs TLS 1.2"));
}

TEST_F(RedisTls, AHandshakeNamesTheHostAndEndsWithItsCall) {
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(listener, reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(listen(listener, 1), 0);
  ASSERT_EQ(getsockname(listener, reinterpret_cast<sockaddr*>(&address), &size), 0);

  ClientOptions options = Options("localhost", ntohs(address.sin_port));
  options.timeout = std::chrono::minutes(5);
  Cancellation cancellation;
  auto outcome = std::async(std::launch::async, [&] {
    return Probe(options, "", OpContext(nullptr, {}, &cancellation));
  });
  const int peer = accept(listener, nullptr, nullptr);
  std::string hello(16 * kKiB, 0);
  EXPECT_GT(read(peer, hello.data(), hello.size()), 0);
  EXPECT_NE(hello.find("localhost"), std::string::npos);
  cancellation.Cancel();
  EXPECT_THAT(outcome.get(), Fails(Code::kCancelled, ""));
  close(peer);
  close(listener);
}

TEST_F(RedisTls, WritingToANodeThatHasDiedRaisesNoSignal) {
  RedisProcess redis;
  const ClientOptions options = Options("127.0.0.1", OpenTlsPort(redis, "IP:127.0.0.1"));
  const auto connection =
      Must(redis::Connection::Open(options.address, options.authorities().get(), {"127.0.0.1"}));
  Await("the handshake", [&] { return Must(connection->Send("PING\r\n")) != 0; });
  std::string buffer(64 * kKiB, 0);
  Await("the answer", [&] { return Must(connection->Receive(buffer)) != 0; });
  EXPECT_TRUE(connection->IsIdle());
  redis.Kill();
  EXPECT_TRUE(Eventually([&] { return !connection->IsIdle(); }));
  const auto before = std::signal(SIGPIPE, SIG_DFL);
  EXPECT_TRUE(Eventually(
      [&] { return MessageOf(connection->Send("PING\r\n").status()) == "Broken pipe"; }));
  std::signal(SIGPIPE, before);
}

TEST_F(RedisTls, APasswordAndAnAuthorityRotateWithoutARestart) {
  const RedisProcess redis;
  redis.Ask(DocumentedAcl());
  const uint16_t port = OpenTlsPort(redis, "IP:127.0.0.1");
  const TestServer server(Flags(fmt::format("rediss://tensorops@127.0.0.1:{}", port)));
  const Client client = server.Connect();
  const auto reconnects = [&] {
    redis.Ask({"CLIENT", "KILL", "USER", "tensorops"});
    return Eventually([&] { return client.ListMaps().ok(); });
  };

  redis.Ask({"ACL", "SETUSER", "tensorops", ">new sesame", "<sesame"});
  Certify(redis, "IP:127.0.0.1", "other-ca");
  WriteFile(files_ / "password", "new sesame\n");
  WriteFile(files_ / "ca.pem", ReadFile(files_ / "other-ca.pem"));
  EXPECT_TRUE(reconnects()) << server.log();

  std::filesystem::remove(files_ / "password");
  WriteFile(files_ / "ca.pem", "");
  EXPECT_TRUE(reconnects()) << server.log();
  EXPECT_THAT(server.log(), HasSubstr("password; keeping what it held before"));
  EXPECT_THAT(server.log(), HasSubstr("PEM; keeping what it held before"));
  EXPECT_THAT(server.log(), Not(HasSubstr("sesame")));
}

TEST_F(RedisTls, AClientCertificateIsPresentedWithItsChainAndRotates) {
  const RedisProcess redis;
  redis.Ask(DocumentedAcl());
  const uint16_t port = OpenTlsPort(redis, "IP:127.0.0.1");
  redis.Ask({"CONFIG", "SET", "tls-auth-clients", "yes"});
  MakeCertificate("issuer", "/CN=issuer", "-CA ca.pem -CAkey ca.key");
  MakeCertificate("client", "/CN=client", "-CA issuer.pem -CAkey issuer.key");
  const std::string chain = ReadFile(files_ / "client.pem") + ReadFile(files_ / "issuer.pem");
  WriteFile(files_ / "client.pem",
            "\xef\xbb\xbf" + std::regex_replace(chain, std::regex("\n"), "\r\n"));
  const auto flags = [&](const std::string& key, const std::string& scheme = "rediss") {
    Words all = Flags(fmt::format("{}://tensorops@127.0.0.1:{}", scheme, port));
    all.push_back("--redis-client-cert=" + files_ / "client.pem");
    all.push_back("--redis-client-key=" + files_ / key);
    return all;
  };
  const auto expect_refusal = [&](const Words& all, const std::string& why) {
    TestServer refused(all);
    EXPECT_EQ(refused.AwaitExit(), 1);
    EXPECT_THAT(refused.log(), HasSubstr(why));
  };
  expect_refusal(flags("issuer.key"), "the first certificate's private key");
  expect_refusal(flags("absent.key"), "cannot read --redis-client-cert");
  expect_refusal(flags("client.key", "redis"), "start with rediss://");

  const TestServer server(flags("client.key"));
  const Client client = server.Connect();
  EXPECT_OK(LoadTable(client, "m", 10, 1, 1));

  MakeCertificate("client", "/CN=client", "-CA other-ca.pem -CAkey other-ca.key");
  EXPECT_TRUE(Eventually([&] {
    redis.Ask({"CLIENT", "KILL", "USER", "tensorops"});
    return ::testing::Value(client.ListMaps(),
                            Fails(Reason::kStoreUnavailable, "may not trust --redis-client-cert"));
  }));
  MakeCertificate("client", "/CN=client", "-CA ca.pem -CAkey ca.key");
  EXPECT_TRUE(Eventually([&] { return client.ListMaps().ok(); })) << server.log();
}

TEST(RedisUser, ARefusedOneRunsNothingAsTheDefaultOne) {
  const RedisProcess redis;
  redis.Ask(DocumentedAcl());
  redis.Ask({"ACL", "SETUSER", "open", "on", "nopass", "+info"});
  ClientOptions options{.address = {"127.0.0.1", redis.port()},
                        .user = "tensorops",
                        .password = [] { return "wrong"; },
                        .timeout = std::chrono::seconds(30)};
  EXPECT_THAT(Probe(options), Fails(Code::kUnauthenticated, "refuses the user"));
  EXPECT_FALSE(redis.Says({"INFO", "commandstats"}, "cmdstat_info:"));
  options.password = [] { return "sesame"; };
  EXPECT_OK(Probe(options));
  options.user = "open";
  options.password = [] { return ""; };
  EXPECT_OK(Probe(options));
}

TEST(RedisUser, APasswordLeavesLoopbackUnencryptedOnlyIfAllowed) {
  const RedisProcess redis;
  redis.Ask(DocumentedAcl());
  const TempDir files;
  WriteFile(files / "password", "sesame");
  // This is no loopback address, but Linux connects it to 127.0.0.1.
  Words flags = {fmt::format("--store=redis://tensorops@0.0.0.0:{}", redis.port()),
                 "--redis-password-file=" + files / "password", "--metrics-listen=off"};
  TestServer refused(flags);
  EXPECT_EQ(refused.AwaitExit(), 1);
  EXPECT_THAT(refused.log(), HasSubstr("unencrypted; use rediss://"));
  EXPECT_FALSE(redis.Says({"INFO", "commandstats"}, "cmdstat_auth:"));

  flags.emplace_back("--allow-plaintext-tokens");
  const TestServer allowed(flags);
  EXPECT_OK(allowed.Connect().ListMaps());
  EXPECT_TRUE(redis.Says({"INFO", "commandstats"}, "cmdstat_auth:"));
  // Without a password there is nothing to keep private.
  EXPECT_OK(Probe({.address = {"0.0.0.0", redis.port()}, .timeout = std::chrono::seconds(30)}));
}

TEST(RedisUser, APasswordFileMayComeLater) {
  const RedisProcess redis;
  const TempDir files;
  const auto start = [&](const std::string& path) {
    return TestServer(
        {"--store=" + redis.url(), "--metrics-listen=off", "--redis-password-file=" + path});
  };
  EXPECT_EQ(start(files / "absent/password").AwaitExit(), 1);
  const TestServer server = start(files / "password");
  EXPECT_OK(server.Connect().ListMaps());
  EXPECT_THAT(server.log(), HasSubstr("going without a password"));

  WriteFile(files / "password", "sesame");
  redis.Ask({"CLIENT", "KILL", "TYPE", "normal"});
  redis.Ask({"CONFIG", "SET", "requirepass", "sesame"});
  EXPECT_TRUE(Eventually([&] {
    return server.Connect().ListMaps().ok() &&
           server.log().find("password again") != std::string::npos;
  }));
}

TEST(ManagedRedis, MayBlockAdministrationAndTheMeasuringOfKeys) {
  Words flags;
  for (const char* command : {"ACL", "CLIENT", "CLUSTER", "COMMAND", "CONFIG", "DEBUG", "KEYS",
                              "MEMORY", "MIGRATE", "OBJECT", "WAIT"}) {
    flags.insert(flags.end(), {"--rename-command", command, ""});
  }
  flags.insert(flags.end(), {"--appendonly", "yes"});
  const RedisProcess redis(flags);
  const TestServer server({"--store=" + redis.url(), "--redis-timeout=30"});
  UseEveryKindOfCall(server);
  const int64_t bytes = Must(LoadTable(server.Connect(), "m", 1000, 256, 1)).bytes;
  EXPECT_GT(bytes, 1000 * 1024);
  EXPECT_LT(bytes, 1200 * 1024);
}

}  // namespace
}  // namespace tensorops
