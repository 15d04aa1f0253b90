// Runs calls that must be refused: at once on the CPU, and on a GPU by rows of NaN and a report.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>

#include "attention/harness/judge.hpp"
#include "support/catch.hpp"

namespace maskl::test {

/// Full of 7, so that a NaN in them was written.
inline Outputs used_outputs(Arena& arena, const Inputs& inputs) {
  const Outputs outputs = poisoned_outputs(arena, inputs);
  fill(outputs.out, 7);
  fill(*outputs.lse, 7);
  return outputs;
}

inline bool is_all_nan(const Tensor& tensor) {
  return std::ranges::all_of(elements_of(tensor), [](double value) { return std::isnan(value); });
}

/// The fault that `call` leads to, which is raised once.
template <class Call>
Error fault_after(const Attention& attention, Call call) {
  if (!on_gpu()) return error_of(call);
  call();
  Error error = error_of([&] { attention.check(); });
  CHECK_NOTHROW(attention.check());
  return error;
}

/// For inputs of four axes, in which sequence `bad` alone is at fault. On a GPU its rows must be NaN, and the others'
/// must be right, as they are with the `mended` inputs.
inline Error fault_in_sequence(Arena& arena, const Attention& attention, const Inputs& inputs, std::int64_t bad,
                               const Inputs& mended) {
  const Outputs outputs = used_outputs(arena, inputs);
  Error error = fault_after(attention, [&] { attention.forward(arena.send(inputs), arena.send(outputs)); });
  arena.fetch(outputs);
  CHECK(mentions(error, "sequence " + std::to_string(bad)));
  const Outputs right = run(arena, attention, mended);
  CHECK_NOTHROW(attention.check());
  CHECK(fault_in(right, attention, mended) == no_fault);
  if (!on_gpu()) return error;

  for (const auto& [got, wanted] : {std::pair(outputs.out, right.out), std::pair(*outputs.lse, *right.lse)}) {
    CHECK(is_all_nan(select(got, 0, bad)));
    copy(select(wanted, 0, bad), select(got, 0, bad));
  }
  CHECK(fault_in(outputs, attention, mended) == no_fault);
  return error;
}

/// Filled with ones, because a workspace needs no set-up.
inline Workspace workspace_of(Arena& arena, std::size_t bytes) {
  std::size_t room = bytes + 256;
  void* data = arena.send(arena.filled(DType::u8, {static_cast<std::int64_t>(room)}, 0xff)).data;
  return {std::align(256, bytes, data, room), bytes};
}

}  // namespace maskl::test
