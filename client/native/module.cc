// The names of the module tensorops._native. _native.pyi documents them.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "client/native/arrays.h"
#include "client/native/connection.h"
#include "tensorops/tuning.h"

namespace tensorops::native {
namespace {

std::string BytesOf(nb::handle value) {
  if (value.is_none()) return "";
  const auto bytes = nb::cast<nb::bytes>(value);
  return {bytes.c_str(), bytes.size()};
}

void Open(Connection* place, std::vector<std::string> addresses, nb::handle settings,
          int max_attempts, std::string shared_memory) {
  const auto text = [](nb::handle value) {
    return nb::cast<std::optional<std::string>>(value).value_or("");
  };
  ClientOptions options = {.addresses = std::move(addresses),
                           .token = text(settings.attr("token")),
                           .max_attempts = max_attempts,
                           .shared_memory = std::move(shared_memory)};
  if (const nb::object tls = settings.attr("tls"); !tls.is_none()) {
    options.tls = {BytesOf(tls.attr("root_certificates")), BytesOf(tls.attr("certificate_chain")),
                   BytesOf(tls.attr("private_key")), text(tls.attr("server_name"))};
  }
  new (place) Connection(options);
}

void RunCommand(const Connection& connection, const std::vector<nb::bytes>& arguments,
                nb::handle log, nb::handle is_cancelled, TimeLimits limits) {
  std::vector<std::string> words(arguments.size());
  std::ranges::transform(arguments, words.begin(), BytesOf);
  connection.RunCommand(words, log, is_cancelled, limits);
}

void Define(nb::module_& module) {
  // A program that drops it from sys.modules imports it anew, but a class can be bound only once.
  static const nb::handle first = module.inc_ref();
  if (!first.is(module)) {
    module.attr("__dict__").attr("update")(first.attr("__dict__"));
    return;
  }
  // This process's other copies of gRPC share nothing with ours, so the setting is ours alone.
  TuneGrpcForSmallCalls();
  // A client may well be open when the interpreter exits.
  nb::set_leak_warnings(false);
  DefineFailure(module);
  module.def("set_dtypes", &SetDTypes);
  nb::class_<Text>(module, "Text")
      .def("__array__", [](const Text& text, const nb::args&, const nb::kwargs&) {
        return ToArray(text.strings);
      });
  module.def("pack_text", &PackText);
  module.def("view_text", &ViewText);

  const nb::class_<Method> method_class(module, "Method", nb::never_destruct());
  module.def(
      "describe",
      [](std::string path, bool writes, nb::handle response) {
        return new Method{std::move(path), writes, Layout::From(response)};
      },
      nb::rv_policy::reference);
  nb::class_<TimeLimits>(module, "TimeLimits").def(nb::init<double, double>());
  nb::class_<Stream>(module, "Stream")
      .def("open_upload", &Stream::OpenUpload)
      .def("write", &Stream::Write)
      .def("finish", &Stream::Finish)
      .def("open_download", &Stream::OpenDownload)
      .def("read", &Stream::Read)
      .def("cancel", &Stream::Cancel);
  nb::class_<Connection>(module, "Connection")
      .def("__init__", &Open)
      .def("call", &Connection::Call)
      .def("ended_descriptor", &Connection::ended_descriptor)
      .def("start", &Connection::Start)
      .def("poll", &Connection::Poll)
      .def("take_ended", &Connection::TakeEnded)
      .def("take_reply", &Connection::TakeReply)
      .def("forget", &Connection::Forget)
      .def("stream", &Connection::MakeStream)
      .def("run_command", &RunCommand)
      .def("take_shortage", &Connection::TakeShortage)
      .def("close", &Connection::Close);
}

}  // namespace
}  // namespace tensorops::native

NB_MODULE(_native, module) { tensorops::native::Define(module); }
