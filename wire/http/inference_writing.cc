#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>
#include <simdjson.h>

#include <charconv>
#include <cmath>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/convert.h"
#include "core/tensor/visit.h"
#include "wire/http/inference_json.h"
#include "wire/inference_types.h"

namespace tensorops::http {
namespace {

// The text is charged in steps of this size.
constexpr size_t kChargeStep = 64 * kKiB;

template <typename T>
void AppendValue(std::string& json, const T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    json += value ? "true" : "false";
  } else if constexpr (kIsInteger<T>) {
    std::array<char, 24> text{};
    json.append(text.data(), std::to_chars(text.begin(), text.end(), value).ptr);
  } else if constexpr (kIsFloat<T>) {
    const double wide = Widen(value);
    if (!std::isfinite(wide)) {
      json += std::isnan(wide) ? R"("NaN")" : wide > 0 ? R"("Infinity")" : R"("-Infinity")";
      return;
    }
    std::array<char, 32> text{};
    const std::string_view digits(text.data(), std::to_chars(text.begin(), text.end(), wide).ptr);
    json += digits;
    // A reader would take it for an integer, and lose the sign of a zero.
    if (digits.find_first_of(".e") == digits.npos) json += ".0";
  } else if constexpr (std::is_convertible_v<T, std::string_view>) {
    json += JsonString(value);
  }
}

class BodyWriter {
 public:
  explicit BodyWriter(Budget& budget) : budget_(budget) {}

  absl::StatusOr<WrittenBody> Write(const InferenceBody& body) {
    json_ = "{";
    AddText("model_name", body.model_name);
    AddText("model_version", body.model_version);
    AddText("id", body.id);
    AddParameters(body.parameters);
    RETURN_IF_ERROR(AddTensors("inputs", body.inputs));
    RETURN_IF_ERROR(AddTensors("outputs", body.outputs));
    json_ += '}';

    WrittenBody written;
    if (!binary_.empty()) written.json_length = json_.size();
    const auto json = std::make_shared<const std::string>(std::move(json_));
    written.bytes.AddShared({*json, json});
    for (wire::MessageWriter::Piece& piece : binary_) written.bytes.AddShared(std::move(piece));
    return written;
  }

 private:
  void Separate() {
    if (json_.back() != '{' && json_.back() != '[') json_ += ',';
  }

  void AddName(std::string_view name) {
    Separate();
    json_ += JsonString(name) + ':';
  }

  void AddText(std::string_view name, const std::string& text) {
    if (text.empty()) return;
    AddName(name);
    json_ += JsonString(text);
  }

  void AddParameters(const ByName<Parameter>& parameters) {
    if (parameters.empty()) return;
    AddName("parameters");
    json_ += '{';
    for (const auto& [name, parameter] : parameters) {
      AddName(name);
      std::visit([&](const auto& value) { AppendValue(json_, value); }, parameter);
    }
    json_ += '}';
  }

  absl::Status AddTensors(std::string_view name, const std::vector<InferenceTensor>& tensors) {
    if (tensors.empty()) return absl::OkStatus();
    AddName(name);
    json_ += '[';
    for (const InferenceTensor& tensor : tensors) {
      Separate();
      if (const absl::Status status = AddTensor(tensor); !status.ok()) {
        return WithContext(Quoted(tensor.name), status);
      }
    }
    json_ += ']';
    return absl::OkStatus();
  }

  absl::Status AddTensor(const InferenceTensor& tensor) {
    json_ += '{';
    AddText("name", tensor.name);
    AddText("datatype", tensor.datatype);
    if (!tensor.datatype.empty()) json_ += ",\"shape\":[" + absl::StrJoin(tensor.shape, ",") + ']';
    ByName<Parameter> parameters = tensor.parameters;
    if (tensor.contents && tensor.is_binary) {
      parameters["binary_data_size"] = uint64_t{tensor.contents->bytes.size()};
      binary_.push_back(*tensor.contents);
    } else if (tensor.contents) {
      ASSIGN_OR_RETURN(const DType dtype, wire::DTypeOfInferenceName(tensor.datatype));
      json_ += ",\"data\":[";
      const ByteReader contents(tensor.contents->bytes);
      RETURN_IF_ERROR(VisitDType(dtype, [&]<typename T>(T) { return AddElements<T>(contents); }));
      json_ += ']';
    }
    AddParameters(parameters);
    json_ += '}';
    return absl::OkStatus();
  }

  template <typename T>
  absl::Status AddElements(ByteReader contents) {
    while (contents.ok() && !contents.rest().empty()) {
      Separate();
      if constexpr (std::is_same_v<T, std::string_view>) {
        const std::string_view text = contents.Take(contents.Read<uint32_t>());
        if (!simdjson::validate_utf8(text)) {
          return InvalidArgument("it has bytes that are not UTF-8, and so needs binary_data");
        }
        // Escaping can make it six times as long.
        RETURN_IF_ERROR(ChargeUpTo(json_.size() + 6 * text.size()));
        AppendValue(json_, text);
      } else {
        if (json_.size() >= charged_) RETURN_IF_ERROR(ChargeUpTo(json_.size()));
        AppendValue(json_, contents.Read<T>());
      }
    }
    return absl::OkStatus();
  }

  absl::Status ChargeUpTo(size_t bytes) {
    if (bytes < charged_) return absl::OkStatus();
    const size_t before = std::exchange(charged_, bytes + std::min(bytes + 1, kChargeStep));
    return budget_.Charge("the reply as JSON", charged_ - before);
  }

  Budget& budget_;
  std::string json_;
  size_t charged_ = 0;
  std::vector<wire::MessageWriter::Piece> binary_;
};

}  // namespace

absl::StatusOr<WrittenBody> WriteInferenceBody(const InferenceBody& body, Budget& budget) {
  return BodyWriter(budget).Write(body);
}

std::string JsonString(std::string_view text) {
  simdjson::builder::string_builder json(text.size() + 2);
  if (simdjson::validate_utf8(text)) {
    json.escape_and_append_with_quotes(text);
  } else {
    json.escape_and_append_with_quotes(std::string_view(absl::CHexEscape(text)));
  }
  return std::string(std::string_view(json));
}

}  // namespace tensorops::http
