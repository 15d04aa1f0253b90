#include "npy.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>

#include "failure.hpp"

namespace masklc {
namespace {

using maskl::DType;

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view magic = "\x93NUMPY";

struct Element {
  std::string_view code;
  DType dtype;

  std::size_t stored_bytes() const { return code[1] - '0'; }
};

/// The first entry for a dtype is the one that is written.
constexpr std::array<Element, 13> elements{{{"b1", DType::boolean},
                                            {"u1", DType::u8},
                                            {"i1", DType::i8},
                                            {"i2", DType::i16},
                                            {"i4", DType::i32},
                                            {"i8", DType::i64},
                                            {"f2", DType::f16},
                                            {"f4", DType::f32},
                                            {"f8", DType::f64},
                                            {"V2", DType::bf16},
                                            {"u2", DType::i32},
                                            {"u4", DType::i64},
                                            {"u8", DType::i64}}};

struct Header {
  Element element{};
  bool big_endian = false;
  bool fortran_order = false;
  Shape shape{};
};

[[noreturn]] void damaged(std::string_view origin) { fail("{} has a damaged .npy header", origin); }

/// The header is a Python dict. This gives its text from the value of `key` onwards.
std::string_view value_of(std::string_view dict, std::string_view key, std::string_view origin) {
  const std::size_t value = dict.find_first_not_of(": ", dict.find(':', dict.find(key)));
  if (value == std::string_view::npos) damaged(origin);
  return dict.substr(value);
}

Shape parse_shape(std::string_view text, std::string_view origin) {
  const std::size_t close = text.find(')');
  if (text[0] != '(' || close == std::string_view::npos) damaged(origin);
  Shape shape;
  for (std::size_t at = 1; (at = text.find_first_not_of(", L", at)) < close;) {  // Python 2 wrote 3L
    const auto [end, error] = std::from_chars(text.data() + at, text.data() + close, shape.emplace_back());
    if (error != std::errc{} || shape.back() < 0) damaged(origin);
    at = end - text.data();
  }
  if (shape.size() > maskl::Tensor::max_rank) {
    fail("{} has {} axes; a tensor has at most {}", origin, shape.size(), maskl::Tensor::max_rank);
  }
  return shape;
}

Header parse_header(std::string_view dict, std::string_view origin) {
  std::string_view type = value_of(dict, "descr", origin);
  if (type[0] == '[') fail("{} holds records; save one field as a plain array", origin);
  type = type.substr(1, type.find(type[0], 1) - 1);
  const std::string_view code = type.substr(std::min(type.find_first_not_of("<>|="), type.size()));
  const auto* element = std::ranges::find(elements, code, &Element::code);
  if (element == elements.end()) {
    fail("{} has the NumPy dtype '{}'; save it as bool, an integer type, float16, float32 or float64", origin, type);
  }
  return {*element, type.starts_with('>'), value_of(dict, "fortran_order", origin).starts_with("True"),
          parse_shape(value_of(dict, "shape", origin), origin)};
}

/// Where the element with this row-major index lies in column-major order.
std::int64_t fortran_index(std::int64_t index, const Shape& shape) {
  std::int64_t result = 0;
  for (std::size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    result = result * shape[axis] + index % shape[axis];
  }
  return result;
}

Array parse_elements(const Header& header, std::string_view stored, std::string_view origin) {
  const std::size_t from = header.element.stored_bytes(), to = maskl::size_of(header.element.dtype);
  const std::size_t expected = bytes_of(header.element.dtype, header.shape) / to * from;
  if (stored.size() != expected) {
    fail("{} {}: shape {} takes {} bytes, and it has {}", origin,
         stored.size() < expected ? "is cut short" : "holds more than one array", to_text(header.shape), expected,
         stored.size());
  }
  Array array(header.element.dtype, header.shape);
  if (from == to && !header.big_endian && !header.fortran_order) {
    std::memcpy(array.data(), stored.data(), expected);
  } else {
    for (std::int64_t index = 0, count = array.elements(); index < count; ++index) {
      char* element = array.data<char>() + index * to;
      stored.copy(element, from, (header.fortran_order ? fortran_index(index, header.shape) : index) * from);
      if (header.big_endian) std::reverse(element, element + from);
    }
  }
  const auto* values = array.data<std::int64_t>();
  if (header.element.code == "u8" && std::any_of(values, values + array.elements(), [](auto x) { return x < 0; })) {
    fail("{} holds a uint64 of 2^63 or more, which MaskL's signed ints cannot", origin);
  }
  return array;
}

}  // namespace

bool is_npy(std::string_view bytes) { return bytes.starts_with(magic); }

Array parse_npy(std::string_view bytes, std::string_view origin) {
  if (!is_npy(bytes)) fail("{} is not a .npy file; write it with numpy.save", origin);
  constexpr std::size_t length_at = magic.size() + 2;
  if (bytes.size() < length_at + 4) damaged(origin);
  const int version = static_cast<unsigned char>(bytes[magic.size()]);
  if (version < 1 || version > 3) fail("{} is .npy version {}; versions 1 to 3 can be read", origin, version);
  const std::size_t dict_at = length_at + (version == 1 ? 2 : 4);
  std::uint32_t length = 0;
  std::memcpy(&length, bytes.data() + length_at, dict_at - length_at);
  if (length > bytes.size() - dict_at) damaged(origin);
  return parse_elements(parse_header(bytes.substr(dict_at, length), origin), bytes.substr(dict_at + length), origin);
}

OutputFile start_npy(const std::string& path, DType dtype, const Shape& shape) {
  std::string sizes;
  for (const std::int64_t size : shape) sizes += std::to_string(size) + ", ";
  std::string dict = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}), }}",
                                 std::ranges::find(elements, dtype, &Element::dtype)->code, sizes);
  dict.append(63 - (magic.size() + 4 + dict.size()) % 64, ' ') += '\n';  // the elements start on a multiple of 64
  const std::array<std::uint16_t, 2> version_and_length{1, static_cast<std::uint16_t>(dict.size())};
  OutputFile file(path);
  file.write(magic);
  file.write(version_and_length.data(), sizeof version_and_length);
  file.write(dict);
  return file;
}

void write_npy(const std::string& path, const Array& array) {
  const Array saved = array.dtype() == DType::bf16 ? array.converted(DType::f32) : array;
  OutputFile file = start_npy(path, saved.dtype(), saved.shape());
  file.write(saved.data(), saved.bytes());
  file.close();
}

}  // namespace masklc
