// The files that masklc binds to parameters. The input's first byte says how to read the rest, which is refused with a
// message or else becomes an array.
#include <algorithm>
#include <string>

#include "failure.hpp"
#include "fuzz.hpp"
#include "npy.hpp"
#include "numbers.hpp"

namespace {

/// The first line becomes the header of a .npy file, and the rest its elements.
std::string framed_as_npy(std::string_view input) {
  const auto length = std::min<std::size_t>({input.find('\n'), input.size(), 255});
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(length) + '\0' + std::string(input);
}

masklc::Array parse(unsigned choice, std::string_view input) {
  if (choice % 16 == 8) return masklc::parse_npy(framed_as_npy(input), "input");
  if (masklc::is_npy(input)) return masklc::parse_npy(input, "input");
  const masklc::Expected expected{"doc", static_cast<int>(choice % 4), choice % 8 >= 4};
  return masklc::parse_array(masklc::plain_text(input, "input"), expected, "input");
}

}  // namespace

void fuzz(std::string_view input) {
  const unsigned choice = take_choice(input);
  try {
    const masklc::Array array = parse(choice, input);
    require(array.shape().size() <= maskl::Tensor::max_rank, "an array's rank is within the limit");
    require(array.elements() <= std::ssize(input), "an array has no more elements than its file has bytes");
    const std::string copy(array.data<char>(), array.bytes());
    require(copy.size() == masklc::bytes_of(array.dtype(), array.shape()), "an array holds all of its shape");
    require(array.view().elements() == array.elements(), "a view has its array's elements");
  } catch (const masklc::Failure& failure) {
    require(*failure.what() != '\0', "a refusal has a message");
  } catch (const maskl::Error& error) {
    require(error.code() == maskl::ErrorCode::limit, error.what());
  }
}
