#include "client/cli/io/json.h"

#include <istream>
#include <nlohmann/json.hpp>
#include <optional>
#include <streambuf>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

using Json = nlohmann::json;
using Kind = Literal::Kind;
using Visit = absl::FunctionRef<absl::Status(Kind, Literal)>;

class InputBuffer final : public std::streambuf {
 public:
  explicit InputBuffer(Input& input) : input_(input) {}
  const absl::Status& status() const { return status_; }

 private:
  int_type underflow() override {
    const absl::StatusOr<std::string_view> block = input_.Read(64 * kKiB);
    status_.Update(block.status());
    if (!block.ok() || block->empty()) return traits_type::eof();
    char* const start = const_cast<char*>(block->data());
    setg(start, start, start + block->size());
    return traits_type::to_int_type(*start);
  }

  Input& input_;
  absl::Status status_;
};

absl::Status FromException(const Json::exception& error, std::string_view last_token) {
  constexpr size_t kShownBytes = 300;
  // The library's messages start with a code in brackets.
  const std::string_view message = error.what();
  const bool may_be_python = last_token.ends_with('N') || last_token.ends_with('I');
  return InvalidArgument("{}{}", message.substr(message.find(' ') + 1, kShownBytes),
                         may_be_python ? " (JSON needs NaN and Infinity in quotes)" : "");
}

// The events of the library's SAX interface, which alone gives a float's digits as written.
class LiteralBuilder {
 public:
  explicit LiteralBuilder(std::optional<Visit> visit) : visit_(visit) {}

  absl::StatusOr<Literal> Run(Input& input) {
    InputBuffer buffer(input);
    std::istream stream(&buffer);
    Json::sax_parse(stream, this, Json::input_format_t::json, /*strict=*/true,
                    /*ignore_comments=*/true);
    RETURN_IF_ERROR(buffer.status());
    RETURN_IF_ERROR(status_);
    return std::move(root_);
  }

  bool null() { return AddScalar(Kind::kNull, ""); }
  bool boolean(bool value) { return AddScalar(Kind::kWord, value ? "true" : "false"); }
  bool number_integer(int64_t value) { return AddScalar(Kind::kWord, std::to_string(value)); }
  bool number_unsigned(uint64_t value) { return AddScalar(Kind::kWord, std::to_string(value)); }
  bool number_float(double, const std::string& text) { return AddScalar(Kind::kWord, text); }
  bool string(std::string& text) {
    // Protobuf's spellings of the floats that JSON lacks.
    const bool is_float = text == "NaN" || text == "Infinity" || text == "-Infinity";
    return AddScalar(is_float ? Kind::kWord : Kind::kString, std::move(text));
  }
  bool binary(Json::binary_t&) { return false; }
  bool key(std::string& name) {
    name_ = std::move(name);
    return true;
  }
  bool start_object(size_t) { return Open(Kind::kObject); }
  bool start_array(size_t) { return Open(Kind::kList); }
  bool end_object() { return Close(); }
  bool end_array() { return Close(); }
  bool parse_error(size_t, const std::string& token, const Json::exception& error) {
    status_ = FromException(error, token);
    return false;
  }

 private:
  bool Open(Kind kind) {
    open_.push_back({.kind = kind, .name = std::exchange(name_, {})});
    if (open_.size() > kMaxRank) status_ = InvalidArgument("it nests over {} deep", kMaxRank);
    return status_.ok();
  }

  bool Close() {
    Literal closed = std::move(open_.back());
    open_.pop_back();
    return Add(std::move(closed));
  }

  bool AddScalar(Kind kind, std::string text) {
    return Add({.kind = kind, .text = std::move(text), .name = std::exchange(name_, {})});
  }

  bool Add(Literal literal) {
    if (open_.empty()) {
      root_ = std::move(literal);
    } else if (open_.size() == 1 && visit_) {
      status_ = (*visit_)(open_.back().kind, std::move(literal));
    } else {
      open_.back().items.push_back(std::move(literal));
    }
    return status_.ok();
  }

  const std::optional<Visit> visit_;
  std::vector<Literal> open_;
  std::string name_;
  Literal root_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Literal> ParseJson(Input& input) { return LiteralBuilder(std::nullopt).Run(input); }

absl::Status ForEachJsonItem(Input& input, Visit visit) {
  ASSIGN_OR_RETURN(const Literal root, LiteralBuilder(visit).Run(input));
  if (root.kind == Kind::kList || root.kind == Kind::kObject) return absl::OkStatus();
  return InvalidArgument("it holds one value, but needs a list or an object");
}

absl::StatusOr<std::string> QuoteJson(std::string_view text) {
  try {
    return Json(text).dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true);
  } catch (const Json::exception&) {
    return InvalidArgument("the string {} is not UTF-8, which JSON needs; use csv or pb",
                           Quoted(text));
  }
}

absl::StatusOr<std::string> UnquoteJson(std::string_view quoted) {
  Input input = Input::FromBytes("", quoted);
  ASSIGN_OR_RETURN(Literal literal, ParseJson(input));
  return std::move(literal.text);
}

}  // namespace tensorops::cli
