#include "api/bundle/format.hpp"

#include <algorithm>
#include <bit>
#include <charconv>

#include "core/fail.hpp"
#include "runtime/cache/hash.hpp"

namespace maskl::api {
namespace {

constexpr std::string_view magic = "maskl-bundle ";
constexpr int format_version = 1;

std::string record(std::string_view kind, std::string_view contents) {
  return fmt::format("{} {}\n{}\n", kind, contents.size(), contents);
}

std::string text_of(const Param& constant) {
  const auto& held = constant.value.held;
  if (const auto* flag = std::get_if<bool>(&held)) return fmt::format("{} bool {:d}", constant.name, *flag);
  if (const auto* integer = std::get_if<std::int64_t>(&held)) return fmt::format("{} i64 {}", constant.name, *integer);
  const double real = std::get<double>(held);
  const auto narrow = static_cast<float>(real);
  const std::string rest = narrow == real ? "" : fmt::format(" {}", std::bit_cast<std::uint64_t>(real));
  return fmt::format("{} f32 {}{}", constant.name, std::bit_cast<std::uint32_t>(narrow), rest);
}

[[noreturn]] void refuse(std::string_view problem) {
  fail(ErrorCode::argument, "the bundle is damaged: {}; copy or export it again", problem);
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view word() { return take(std::min(rest_.find_first_of(" \n"), rest_.size())); }

  std::string name() {
    const std::string_view text = word();
    if (text.empty()) refuse("a name is missing");
    return std::string(text);
  }

  /// Of a record, after its kind.
  std::string_view contents() {
    const auto count = number<std::size_t>();
    if (count >= rest_.size() || rest_[count] != '\n') refuse("a record does not have the length that it states");
    return take(count);
  }

  template <class Number>
  Number number() {
    const std::string_view digits = word();
    Number value{};
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc{} || end != digits.data() + digits.size()) refuse("a number is malformed");
    return value;
  }

  bool flag() {
    const auto value = number<unsigned>();
    if (value > 1) refuse("a flag is neither 0 nor 1");
    return value == 1;
  }

  DType dtype() {
    const std::string_view name = word();
    for (int code = 0; code <= static_cast<int>(DType::e5m2); ++code) {
      if (name == name_of(static_cast<DType>(code))) return static_cast<DType>(code);
    }
    refuse("a dtype is unknown");
  }

  Value constant() {
    switch (dtype()) {
      case DType::boolean: return flag();
      case DType::i64: return number<std::int64_t>();
      case DType::f32: {
        const auto narrow = std::bit_cast<float>(number<std::uint32_t>());
        return rest_.empty() ? narrow : std::bit_cast<double>(number<std::uint64_t>());
      }
      default: refuse("a constant is not bool, i64 or f32");
    }
  }

 private:
  /// `count` bytes, and the separator after them.
  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(std::min(count + 1, rest_.size()));
    return taken;
  }

  std::string_view rest_;
};

Signature read_signature(Reader fields) {
  Signature signature{.device = Device::cuda()};
  signature.dtype = fields.dtype();
  signature.head_dim = fields.number<int>();
  signature.value_dim = fields.number<int>();
  signature.kv_dtype = fields.dtype();
  signature.paged = fields.flag();
  signature.dropout = fields.flag();
  signature.backward = fields.flag();
  return signature;
}

ParamType read_parameter(Reader fields) {
  // Braces evaluate their elements in order.
  ParamType type{fields.name(), fields.dtype(), fields.number<int>(), fields.flag()};
  if (type.rank < 0 || type.rank > (type.is_tensor ? Tensor::max_rank : 0)) refuse("a parameter's rank is impossible");
  if (!fields.rest().empty()) type.row_length = fields.number<std::int64_t>();
  return type;
}

Signature& latest_signature(BundleContents& contents) {
  if (contents.signatures.empty()) refuse("a parameter or a gradient comes before any signature");
  return contents.signatures.back();
}

/// Records of other kinds are for later releases.
void read_record(std::string_view kind, Reader fields, BundleContents& contents) {
  if (kind == "mask" || kind == "score") {
    refuse("it has two masks or two scores");
  } else if (kind == "origin") {
    contents.origin = fields.rest();
  } else if (kind == "constant") {
    contents.source.constants.push_back({fields.name(), fields.constant()});
  } else if (kind == "signature") {
    contents.signatures.push_back(read_signature(fields));
  } else if (kind == "parameter") {
    latest_signature(contents).params.push_back(read_parameter(fields));
  } else if (kind == "gradient") {
    latest_signature(contents).d_params.push_back(fields.name());
  } else if (kind == "kernel") {
    const std::string tag = fields.name();
    contents.images_by_tag[tag] = std::make_shared<const cuda::Image>(cuda::Image{std::string(fields.rest())});
  } else if (kind == "compiler") {
    const auto found = contents.images_by_tag.find(fields.name());
    if (found == contents.images_by_tag.end()) refuse("a compiler comes before its kernel");
    if (found->second->compiler != cuda::Version{}) refuse("a kernel has two compilers");
    const cuda::Version compiler{fields.number<int>(), fields.number<int>()};
    if (compiler.major <= 0) refuse("a compiler has no version");
    found->second = std::make_shared<const cuda::Image>(cuda::Image{found->second->bytes, compiler, fields.flag()});
  }
}

std::string records_of(const Signature& signature) {
  std::string records =
      record("signature", fmt::format("{} {} {} {} {:d} {:d} {:d}", name_of(signature.dtype), signature.head_dim,
                                      signature.value_dim, name_of(signature.kv_dtype.value_or(signature.dtype)),
                                      signature.paged, signature.dropout, signature.backward));
  for (const ParamType& type : signature.params) {
    const std::string rest = type.row_length ? fmt::format(" {}", *type.row_length) : "";
    records += record("parameter",
                      fmt::format("{} {} {} {:d}{}", type.name, name_of(type.dtype), type.rank, type.is_tensor, rest));
  }
  for (const std::string& name : signature.d_params) records += record("gradient", name);
  return records;
}

}  // namespace

std::string write_bundle(const BundleContents& contents) {
  std::string body = record("mask", contents.source.mask) + record("score", contents.source.score);
  body += record("origin", contents.origin);
  for (const Param& constant : contents.source.constants) body += record("constant", text_of(constant));
  for (const Signature& signature : contents.signatures) body += records_of(signature);
  for (const auto& [tag, image] : contents.images_by_tag) {
    body += record("kernel", fmt::format("{} {}", tag, image->bytes));
    if (image->compiler == cuda::Version{}) continue;
    body += record("compiler", fmt::format("{} {} {} {:d}", tag, image->compiler.major, image->compiler.minor,
                                           image->is_serialised));
  }
  return fmt::format("{}{} {}\n{}", magic, format_version, cache::digest_of(body), body);
}

BundleContents read_bundle(std::string_view bytes) {
  if (!bytes.starts_with(magic)) fail(ErrorCode::argument, "this is not a bundle, which starts with '{}'", magic);
  Reader file(bytes.substr(magic.size()));
  if (const int format = file.number<int>(); format != format_version) {
    if (format < 1) refuse("its format is not a positive number");
    fail(ErrorCode::unsupported, "the bundle has format {}, but MaskL {} reads format {}; upgrade MaskL", format,
         version(), format_version);
  }
  if (const std::string_view checksum = file.word(); checksum != cache::digest_of(file.rest())) {
    refuse("its checksum does not match");
  }
  const auto text = [&](std::string_view kind) {
    if (file.word() != kind) refuse("it does not start with a mask and a score");
    return std::string(file.contents());
  };
  BundleContents contents{.source = {.mask = text("mask"), .score = text("score")}};
  while (!file.rest().empty()) {
    const std::string_view kind = file.word();
    read_record(kind, Reader(file.contents()), contents);
  }
  if (contents.signatures.empty()) refuse("it has no signature");
  return contents;
}

}  // namespace maskl::api
