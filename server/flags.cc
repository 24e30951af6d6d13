#include "server/flags.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <sstream>
#include <vector>

#include "core/maps/map_rules.h"
#include "core/pipeline/item_cache.h"
#include "core/runtime/machine.h"
#include "server/config/text_file.h"

namespace tensorops::server {
namespace {

class ConfigFormat final : public CLI::ConfigTOML {
 public:
  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    std::istringstream text(ReadText(file));
    std::vector<CLI::ConfigItem> items = CLI::ConfigTOML::from_config(text);
    for (CLI::ConfigItem& item : items) std::replace(item.name.begin(), item.name.end(), '_', '-');
    return items;
  }
};

CLI::Option* AddBytes(CLI::App& app, const std::string& name, size_t& bytes, size_t most,
                      const std::string& help, size_t least = kKiB) {
  return app.add_option(name, bytes, help)
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(least, most).description(""))
      ->type_name("BYTES");
}

void AddCount(CLI::App& app, const std::string& name, size_t& count, size_t most,
              const std::string& help) {
  app.add_option(name, count, help)
      ->check(CLI::Range(size_t{1}, most).description(""))
      ->type_name("N");
}

void AddSeconds(CLI::App& app, const std::string& name, Seconds& seconds, double least,
                const std::string& help) {
  const auto store = [&seconds, name](double count) {
    if (std::isnan(count)) throw CLI::ValidationError(name, "needs to be a number");
    seconds = Seconds(count);
  };
  app.add_option_function<double>(name, store, help)
      ->check(CLI::Range(least, 1e6).description(""))
      ->type_name("SECONDS")
      ->default_str(CLI::detail::to_string(seconds.count()));
}

// Gives what is wrong with a glob that no map's name could match.
std::string CheckMapPattern(std::string pattern) {
  const auto special = [](char c) {
    return std::string_view("*?[]!^").find(c) != std::string::npos;
  };
  std::replace_if(pattern.begin(), pattern.end(), special, 'a');
  return CheckMapName("", pattern).ok() ? ""
                                        : "needs a map's name, in which *, ? and [...] may stand";
}

void AddServingFlags(CLI::App& app, Config& config) {
  app.option_defaults()->group("Serving");
  app.add_option("--listen", config.listen, "gRPC address: HOST:PORT or unix:PATH");
  app.add_option("--http-listen", config.http_listen,
                 "Address of the Open Inference Protocol over HTTP: the same, or off");
  app.add_option("--metrics-listen", config.metrics_listen, "Prometheus address: IP:PORT, or off");
  app.add_option("--address-file", config.address_file,
                 "Write the bound addresses here when ready");
  app.add_option("--parent-pid", config.parent_pid,
                 "Stop once this process, which starts the server, has ended")
      ->check(CLI::PositiveNumber.description(""))
      ->type_name("PID")
      ->default_str("");
  app.add_option("--store", config.store,
                 "Where maps are kept: dir:PATH, memory or redis[s]://[USER@]HOST:PORT");
  app.add_option("--sync-writes", config.sync_writes,
                 "Make each write survive power loss, or a Redis failover")
      ->default_str("true");
  app.add_option("--redis-password-file", config.redis_password_file,
                 "File of Redis's password; or set TENSOROPS_REDIS_PASSWORD");
  app.add_option("--redis-ca-cert", config.redis_ca_cert,
                 "PEM file of the authorities to trust for rediss://, in place of the system's");
  CLI::Option* const certificate =
      app.add_option("--redis-client-cert", config.redis_client_cert,
                     "PEM certificate chain to present to a Redis that asks for one");
  CLI::Option* const key =
      app.add_option("--redis-client-key", config.redis_client_key, "Its PEM private key");
  certificate->needs(key);
  key->needs(certificate);
  app.add_flag("--redis-allow-volatile", config.redis_allow_volatile,
               "Write to a Redis that would lose acknowledged writes in a restart, or evict them");
  AddSeconds(app, "--redis-timeout", config.redis_timeout, 0.1,
             "A Redis node that is silent for this long counts as down");
  // Not an option of type vector, for which CLI11 would take the glob [ab] for a list.
  const auto store_patterns = [&config](const CLI::results_t& patterns) {
    config.redis_mirror = patterns;
    return true;
  };
  app.add_option("--redis-mirror", store_patterns,
                 "Keep the maps whose names match this glob in memory as well; repeatable")
      ->take_all()
      ->delimiter(',')
      ->check(CheckMapPattern)
      ->type_name("PATTERN");
  AddSeconds(app, "--redis-max-staleness", config.redis_max_staleness, 0.01,
             "Read from Redis while the mirrors may be further behind than this");
  app.add_option("--pipelines", config.pipelines,
                 "Directory of named pipelines (.json, .txtpb), read again on SIGHUP");
  app.add_option("--shared-memory-prefix", config.shared_memory_prefix,
                 "Let local callers pass tensors in shared memory whose name starts so: /NAME")
      ->check([](const std::string& prefix) -> std::string {
        const bool sound = prefix.size() > 1 && prefix.rfind('/') == 0;
        return sound || prefix.empty() ? "" : "needs a slash and then a name, such as /tensorops";
      });
  AddCount(app, "--threads", config.threads, 1024, "Compute threads");
  app.add_option("--device", config.device, "Where kernels run")
      ->check(CLI::IsMember({"cpu", "cuda", "auto"}));
  AddSeconds(app, "--max-connection-age", config.max_connection_age, 1,
             "Ask clients to reconnect after this long");
  AddSeconds(app, "--drain-delay", config.drain_delay, 0, "Keep serving this long after SIGTERM");
  AddSeconds(app, "--drain-timeout", config.drain_timeout, 0,
             "Then wait this long for calls in flight");
  AddSeconds(app, "--slow-call-threshold", config.slow_call_threshold, 0,
             "Log where the time went in calls that take this long; 0 for none");
  app.add_option("--log-format", config.log_format)->check(CLI::IsMember({"text", "json"}));
  app.add_option("--log-level", config.log_level)
      ->check(CLI::IsMember({"debug", "info", "warn", "error"}));
}

void AddLimitFlags(CLI::App& app, Config& config) {
  constexpr size_t kVast = size_t{1} << 60;
  app.option_defaults()->group("Limits (sizes take units, such as 64MiB or 2GB)");
  AddBytes(app, "--max-message-bytes", config.max_message_bytes, 1024 * kMiB,
           "Of a request, its decoded tensors and its reply, each");
  AddBytes(app, "--max-inflight-bytes", config.max_inflight_bytes, kVast,
           "Of all calls in flight; by default, enough for one call of the largest size")
      ->default_str("");
  AddCount(app, "--max-inflight-calls", config.max_inflight_calls, 1'000'000,
           "Reads in flight, and writes");
  AddCount(app, "--max-bulk-calls", config.max_bulk_calls, 1024,
           "Exports in flight, and imports or copies");
  AddBytes(app, "--max-map-bytes", config.max_map_bytes, kVast, "Of all maps and imports");
  AddBytes(app, "--item-cache-bytes", config.item_cache_bytes, ItemCache::kMostBytes,
           "Of what models have computed for stored items; 0 keeps none", /*least=*/0);
  AddCount(app, "--max-maps", config.max_maps, 100'000, "Maps, besides those that versions own");
  AddCount(app, "--max-pipeline-versions", config.max_pipeline_versions, 1024,
           "Published versions of each pipeline");
  AddCount(app, "--max-shared-regions", config.max_shared_regions, 100'000,
           "Registered regions of shared memory");
  AddBytes(app, "--max-shared-bytes", config.max_shared_bytes, kVast, "Of all those regions");
  AddBytes(app, "--max-device-bytes", config.max_device_bytes, kVast,
           "GPU memory, all taken at the start");
  AddSeconds(app, "--staged-timeout", config.staged_timeout, 0.1,
             "Drop a staged import that nothing has taken after this long");
  AddSeconds(app, "--stall-timeout", config.stall_timeout, 0.1,
             "Cancel a call whose client takes this long to send or take a message");
}

void AddAccessFlags(CLI::App& app, Config& config) {
  app.option_defaults()->group("Access");
  CLI::Option* const certificate =
      app.add_option("--tls-cert", config.tls.certificate, "PEM certificate chain; turns on TLS");
  CLI::Option* const key = app.add_option("--tls-key", config.tls.key, "Its PEM private key");
  certificate->needs(key);
  key->needs(certificate);
  app.add_option("--tls-client-ca", config.tls.client_ca,
                 "Require client certificates from this CA")
      ->needs(certificate);
  const auto store_role = [&config](const std::string& role) {
    config.client_cert_role = RoleNamed(role);
  };
  app.add_option_function<std::string>("--client-cert-role", store_role,
                                       "The role of a client certificate without a token")
      ->check(CLI::IsMember(std::vector<std::string>(kRoleNames.begin(), kRoleNames.end())))
      ->default_str("read-only");
  app.add_option("--tokens", config.tokens, "File of bearer tokens: ROLE TOKEN on each line");
  app.add_flag("--allow-anonymous", config.allow_anonymous,
               "Listen beyond loopback with neither tokens nor client certificates");
  app.add_flag("--allow-plaintext-tokens", config.allow_plaintext_tokens,
               "Take tokens, and send the Redis password, without TLS beyond loopback, because a "
               "service mesh encrypts");
}

// CLI11's own support ranks the environment below the config file, and drops a bad value silently.
// So variables go in as flags, ahead of the real ones. It takes its arguments last first.
std::vector<std::string> ReversedArguments(const CLI::App& app, int argc, const char* const* argv) {
  std::vector<std::string> arguments(std::make_reverse_iterator(argv + argc),
                                     std::make_reverse_iterator(argv + 1));
  for (const CLI::Option* option : app.get_options()) {
    const std::string& flag = option->get_lnames().front();
    const std::string variable =
        "TENSOROPS_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag, {{"-", "_"}}));
    const char* const value = std::getenv(variable.c_str());
    if (value == nullptr || *value == '\0' || flag == "help" || flag == "version") continue;
    const auto gives_it = [&](std::string_view argument) {
      return argument.substr(0, argument.find('=')) == "--" + flag;
    };
    // A repeatable flag would add to the variable's values, not beat them.
    const bool repeatable = option->get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll;
    if (repeatable && std::any_of(argv + 1, argv + argc, gives_it)) continue;
    arguments.push_back(absl::StrCat("--", flag, "=", value));
  }
  return arguments;
}

}  // namespace

std::variant<Config, int> ParseFlags(int argc, const char* const* argv) {
  Config config;
  config.threads = UsableCpus();
  config.max_map_bytes = UsableMemoryBytes() / 2;
  config.item_cache_bytes = std::min(UsableMemoryBytes() / 16, 2048 * kMiB);

  CLI::App app(
      "Serves Bucketize, StatelessShuffle, the dedup ops, tensor maps and pipelines of them over "
      "gRPC.",
      "tensorops-server");
  app.footer(
      "Each flag is also an environment variable (TENSOROPS_LISTEN) and a key in the config file\n"
      "(listen = \"127.0.0.1:50051\"). A flag beats a variable, which beats the file.\n"
      "For a damaged directory of maps, see: tensorops-server salvage --help");
  app.set_version_flag("--version", TENSOROPS_VERSION);
  app.option_defaults()->always_capture_default()->take_last();
  app.set_config("--config", "", "TOML file of settings");
  app.config_formatter(std::make_shared<ConfigFormat>());
  app.allow_config_extras(CLI::config_extras_mode::error);
  AddServingFlags(app, config);
  AddLimitFlags(app, config);
  AddAccessFlags(app, config);
  try {
    app.parse(ReversedArguments(app, argc, argv));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (app.count("--max-inflight-bytes") == 0) {
    // A call is charged for its parsed request, its tensors, its results and its encoded reply.
    config.max_inflight_bytes = std::max(4 * config.max_message_bytes + kMiB, 64 * kMiB);
  }
  return config;
}

}  // namespace tensorops::server
