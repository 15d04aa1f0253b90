// Seeded random masks and scores, as text, with their bindings. They are well typed and use every operator, and their
// data holds negatives, zeros, the extreme ints, infinities and NaN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "maskl/maskl.hpp"

namespace maskl::test {

enum class RandomScore : std::uint8_t {
  none,
  bounded,  ///< Stays near `score`, or is -inf, so that attention can be compared with a reference.
  any,
};

struct RandomOptions {
  /// A bare b, h, q or kv indexes only axes that are this long. Other reads may be out of range.
  std::int64_t batch = 2, heads = 2, positions = 40;
  int depth = 4;
  RandomScore score = RandomScore::none;
};

struct RandomProgram {
  std::string mask;
  std::string score;
  Params params;  ///< Sorted by name: those that the texts use, in host memory.
  /// For each parameter, the memory that its tensor views; null for a host scalar.
  std::vector<std::shared_ptr<std::vector<std::byte>>> memory;

  /// The same bindings on a device. `copy` puts the bytes there and returns their address.
  Params params_on(Device device, const std::function<void*(std::span<const std::byte>)>& copy) const;
};

RandomProgram random_program(std::uint64_t seed, const RandomOptions& options = {});

}  // namespace maskl::test
