#pragma once

#include <sstream>
#include <string>

namespace maskl::test {

template <class... Parts>
std::string words(const Parts&... parts) {
  std::ostringstream text;
  ((text << parts << ' '), ...);
  return text.str();
}

}  // namespace maskl::test
