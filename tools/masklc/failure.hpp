// What masklc itself refuses. The library's failures are maskl::Error.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace masklc {

/// Bad data or a failed check: exit status 1.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Flags that do not go together: exit status 2.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class Kind = Failure, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Kind(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace masklc
