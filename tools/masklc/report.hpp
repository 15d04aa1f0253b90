// A command's result, both as text for people and as fields for --json.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace masklc {

struct Report {
  using Field =
      std::variant<bool, std::int64_t, double, std::string, std::vector<std::int64_t>, std::vector<std::string>>;

  std::string text{};
  std::vector<std::pair<std::string, Field>> fields{};
  std::string failure{};  ///< Why a check failed, if one did. The rest of the report still stands.

  /// A slash nests: "tiles/full", "parameters/0/name".
  void set(std::string path, Field value) { fields.emplace_back(std::move(path), std::move(value)); }

  /// Adds a line of text, with its label in a column of its own.
  template <class... Args>
  void line(std::string_view label, fmt::format_string<Args...> format, Args&&... args) {
    text += fmt::format("{:<13} {}\n", label, fmt::format(format, std::forward<Args>(args)...));
  }

  std::string json() const;
};

}  // namespace masklc
