// A mask drawn small: each pixel holds the share of its pairs that are kept.
#pragma once

#include <string>
#include <vector>

#include "options.hpp"

namespace masklc {

struct Picture {
  Extent size{};
  std::vector<float> shares{};  ///< Row-major. Exactly 0 or 1 only where no pair, or every pair, is kept.
};

/// One character a pixel, in shades from a dot to a full block.
std::string as_text(const Picture& picture);
std::string as_png(const Picture& picture);

}  // namespace masklc
