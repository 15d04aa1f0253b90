#pragma once

#include <string>
#include <string_view>

namespace maskl::cache {

inline constexpr std::size_t digest_length = 32;

/// XXH3's 128-bit hash, in hexadecimal. It detects damage and tells keys apart; it is not cryptographic.
std::string digest_of(std::string_view bytes);

}  // namespace maskl::cache
