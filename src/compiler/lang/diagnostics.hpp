// Errors that point at the text, and advise.
#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "maskl/error.hpp"

namespace maskl::lang {

/// Byte offsets; the end is exclusive.
struct Extent {
  std::size_t begin = 0;
  std::size_t end = 0;
};

/// The source of a mask or a score.
struct Text {
  std::string source;
  bool is_score = false;

  std::string_view role() const { return is_score ? "score" : "mask"; }
  std::string_view view(Extent extent) const {
    return std::string_view(source).substr(extent.begin, extent.end - extent.begin);
  }
  /// On one line and shortened, for quoting in a message.
  std::string quote(Extent extent) const;

  /// Throws an error that gives the line and column, and underlines the extent.
  template <class... Args>
  [[noreturn]] void fail(ErrorCode code, Extent extent, fmt::format_string<Args...> format, Args&&... args) const {
    raise(code, extent, format, fmt::make_format_args(args...));
  }

 private:
  [[noreturn]] void raise(ErrorCode code, Extent extent, fmt::string_view format, fmt::format_args args) const;
};

/// "; did you mean 'x'?" for the first of the nearest candidates, or nothing if none is near.
std::string suggestion(std::string_view name, std::span<const std::string_view> candidates);

/// "1 index", "2 indices".
std::string counted(std::size_t count, std::string_view one, std::string_view many);

}  // namespace maskl::lang
