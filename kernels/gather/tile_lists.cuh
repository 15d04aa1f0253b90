// A mask that is no selection, as the gathering kernels see one: its lists are the tiles that its plan keeps.
#pragma once

#include "abi/gather.h"
#include "ptx/common.cuh"

namespace maskl::device {

/// A selection's Lists is generated, and has these members and some for planning.
template <class Mask>
struct TileLists {
  using Data = typename Mask::Data;
  static constexpr bool selects = false;
  static constexpr bool is_table = false;
  static constexpr bool has_others = false;
  static constexpr bool has_query_blocks = false;
  static constexpr bool keeps_listed_keys = Mask::keeps_all;
  static constexpr bool uses_head = Mask::uses_head;
  static constexpr i32 run_keys = list_tile_keys;  ///< 0 if only the list knows.

  static MASKL_INLINE bool keeps_listed(const Data& d, const Context& c, i32 q, i32 kv) {
    const auto head = Mask::head(d, c);
    return Mask::pair(d, c, head, Mask::query(d, c, head, q), Mask::key(d, c, head, kv));
  }
};

}  // namespace maskl::device
