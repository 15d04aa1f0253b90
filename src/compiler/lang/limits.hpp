// What a mask or a score may hold. Each has the limits to itself, except that they share the parameters.
#pragma once

#include <cstddef>

namespace maskl::lang {

inline constexpr std::size_t max_source_bytes = std::size_t{64} << 10;
/// Generated code repeats a parameter's name at each of its reads.
inline constexpr std::size_t max_name_bytes = 256;
inline constexpr int max_nesting = 256;
inline constexpr std::size_t max_nodes = 100'000;
/// A reduction is unrolled.
inline constexpr std::size_t max_reduced_entries = 256;

/// Calls, and uses of a `let` or an argument, leave no node behind, but inlining them takes time.
inline constexpr std::size_t max_inlining_steps = 20 * max_nodes;

}  // namespace maskl::lang
