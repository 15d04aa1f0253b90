// Short texts that make large programs.
#pragma once

#include <string>

namespace maskl::test {

inline std::string repeat(const std::string& text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

/// Defines f0(x) as `first`, each later function as `next`, and top(x) as the last. In `next`, F stands for the
/// function before, and N for 2 to the power of its level.
inline std::string tower(int levels, const std::string& first, const std::string& next) {
  std::string text = "def f0(x)=" + first + ";";
  for (int i = 0; i < levels; ++i) {
    text += "def f" + std::to_string(i + 1) + "(x)=";
    for (const char letter : next) {
      text +=
          letter == 'F' ? "f" + std::to_string(i) : (letter == 'N' ? std::to_string(1LL << i) : std::string(1, letter));
    }
    text += ";";
  }
  return text + "def top(x)=f" + std::to_string(levels) + "(x);";
}

}  // namespace maskl::test
