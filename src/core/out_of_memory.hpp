#pragma once

#include <new>
#include <string_view>

#include "core/fail.hpp"

namespace maskl {

/// Runs `action`. If the heap runs out, the error says what the memory was for.
template <class Action>
auto reporting_out_of_memory(std::string_view purpose, Action action) {
  try {
    return action();
  } catch (const std::bad_alloc&) {
    fail(ErrorCode::out_of_memory, "there is not enough host memory for {}", purpose);
  }
}

}  // namespace maskl
