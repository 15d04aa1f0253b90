// What a serving engine needs to know about a mask before it chunks prompts, shares prefixes or frees pages.
//
//   auto attention = maskl::compile({.mask = "causal && (kv < 4 || q - kv < w)"});
//   auto known = maskl::properties_of(attention, {{"w", 1024}});  // a window of 1024, and 4 sink keys
#pragma once

#include <cstdint>
#include <optional>

#include "maskl/maskl.hpp"

namespace maskl {

/// Each answer errs on the safe side, which is that of its default.
struct MaskProperties {
  /// A query may keep a key at a later position, which makes chunked prefill and prefix caching wrong.
  bool looks_ahead = true;
  /// The mask or the score reads b, q_start or kv_start, so two requests with one prefix may differ.
  bool varies_by_sequence = true;
  /// It reads a length or an offset, so a result may depend on how its prompt was chunked.
  bool reads_lengths = true;
  /// No query keeps a key with q - kv >= window, unless kv < sink_keys. Empty if no such bound was proved.
  std::optional<std::int64_t> window{};
  std::int64_t sink_keys = 0;

  bool operator==(const MaskProperties&) const = default;
};

/// Holds for these host scalars, whatever the tensors hold and whatever the other parameters are. Reads no tensor.
MASKL_API MaskProperties properties_of(const Attention& attention, const Params& params = {});

}  // namespace maskl
