// Inputs in the layouts of a serving engine.
#pragma once

#include <cmath>

#include "attention/harness/arena.hpp"

namespace maskl::test {

Tensor running_sum(Arena& arena, const Sizes& lengths);
std::int64_t total(const Sizes& lengths);

/// Four query heads over two key heads, with the last query at the last key.
Inputs packed(Arena& arena, const Sizes& q_lens, const Sizes& kv_lens);
/// A padded cache, whose slots past each length hold NaN.
Inputs padded(Arena& arena, const Shape& shape, const Sizes& kv_lens);
/// The same keys and values, scattered over a pool of [page, slot, head, dim]. What is not in use holds `unused`.
Inputs paged(Arena& arena, const Inputs& plain, std::int64_t page_size, double unused = NAN);

}  // namespace maskl::test
