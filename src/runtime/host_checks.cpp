#include "runtime/host_checks.hpp"

#include <algorithm>
#include <cstring>

#include "abi/audit.h"
#include "compiler/passes/prover/bounds.hpp"
#include "compiler/passes/prover/corners.hpp"
#include "compiler/passes/simplify.hpp"
#include "core/fail.hpp"
#include "core/out_of_memory.hpp"
#include "runtime/faults.hpp"
#include "runtime/held_lengths.hpp"
#include "runtime/host.hpp"

namespace maskl::runtime {
namespace {

using abi::Cause;

std::string numbers_behind(const abi::Fault& fault, const Problem& problem) {
  const abi::Batch& batch = given_batch(problem);
  const abi::Axis& axis = fault.subject == 0 ? batch.q : batch.kv;
  const abi::i32 b = fault.sequence;
  if (fault.cause == Cause::starts_decrease || fault.cause == Cause::starts_overrun) {
    return fmt::format(": it runs from {} to {}, of {}", axis.starts[b], axis.starts[b + 1], axis.packed_tokens);
  }
  if (fault.cause == Cause::offset_missing) {
    return fmt::format(": {} and {}", stated_length(batch.q, b), stated_length(batch.kv, b));
  }
  if (fault.cause == Cause::offset_past_limit) return "";
  const abi::RowRange room = room_of(axis, fault.subject == 0 ? problem.lengths.q_room : problem.lengths.kv_room, b);
  return fmt::format(": {}, of at most {}", stated_length(axis, b),
                     fault.cause == Cause::past_bound ? axis.max_len : room.end - room.first);
}

std::uint64_t fingerprint_of(const Tensor& tensor, abi::u32 table, abi::u32 most_read_whole) {
  abi::Sampler sampler;
  for (int axis = 0; axis < tensor.rank; ++axis) sampler.add_axis(tensor.shape[axis], tensor.strides[axis]);
  sampler.limit_to(most_read_whole);
  const std::size_t bytes = size_of(tensor.dtype);
  std::uint64_t sum = 0;
  for (abi::u32 element = 0; element < sampler.count(); ++element) {
    abi::u32 rest = sampler.number_of(element);
    std::int64_t offset = 0;
    for (int axis = tensor.rank; axis-- > 0;) offset += sampler.step(rest, tensor.shape[axis], tensor.strides[axis]);
    abi::u64 bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(tensor.data) + offset * static_cast<std::int64_t>(bytes), bytes);
    sum += abi::fingerprint_term(table, element, bits);
  }
  return sum;
}

abi::u32 subject_of(const ir::Graph& graph, std::size_t parameter) {
  return subject_for(fmt::format("'{}'", graph.parameters()[parameter].type.name));
}

/// Whether the mask keeps a pair between the corners of `at`. It halves whatever the bounds leave open.
bool keeps_any(ir::Interpreter& may_keep, ir::Interpreter& keeps, ir::Point at) {
  constexpr std::int64_t few_pairs = 64;
  if (may_keep.run(at).integer == 0) return false;
  const std::int64_t rows = at.q_last - at.q_first + 1;
  const std::int64_t columns = at.kv_last - at.kv_first + 1;
  if (rows * columns <= few_pairs) {
    for (at.q = at.q_first; at.q <= at.q_last; ++at.q) {
      for (at.kv = at.kv_first; at.kv <= at.kv_last; ++at.kv) {
        if (keeps.run(at).integer != 0) return true;
      }
    }
    return false;
  }
  ir::Point second = at;
  if (rows > columns) {
    at.q_last = (second.q_first += rows / 2) - 1;
  } else {
    at.kv_last = (second.kv_first += columns / 2) - 1;
  }
  return keeps_any(may_keep, keeps, at) || keeps_any(may_keep, keeps, second);
}

}  // namespace

void check_lengths(const Problem& problem) {
  const abi::Batch& batch = given_batch(problem);
  for (abi::i32 b = 0; b < batch.sequences; ++b) {
    const abi::Fault fault = fault_in_sequence(batch, problem.lengths, b);
    if (fault.cause != Cause::none) raise(fault, numbers_behind(fault, problem));
  }
}

std::uint64_t fingerprint_of(const ir::Graph& graph, const Problem& problem) {
  std::uint64_t sum = 0;
  const abi::Batch& batch = given_batch(problem);
  for (abi::i32 b = 0; b < batch.sequences; ++b) sum += fingerprint_of_sequence(batch, b);
  abi::u32 tables = 0;
  for (std::size_t i = 0; i < graph.parameters().size(); ++i) {
    const auto* tensor = graph.parameters()[i].in_mask ? std::get_if<Tensor>(&problem.arguments[i]->held) : nullptr;
    if (tensor != nullptr) sum += fingerprint_of(*tensor, ++tables, most_read_whole(problem.batch));
  }
  return sum;
}

ReadCheck::ReadCheck(const ir::Graph& graph, ir::Id mask, std::optional<ir::Id> score, const Backend& backend,
                     Device device)
    : graph_(graph),
      backend_(backend),
      device_(device),
      search_(graph, mask, score),
      rows_(passes::searched_rows(graph, std::array{score.value_or(mask)})) {}

void ReadCheck::prepare() const {
  if (search_.has_suspects()) masker();
}

const BlockMasker& ReadCheck::masker() const {
  return masker_.get([&] { return backend_.make_block_masker(search_.program(), device_); });
}

void ReadCheck::check(const Problem& problem, const Problem& on_host, const Queue& queue) const {
  if (problem.trusts_reads) return;
  check_rows(on_host);
  if (!search_.need_for(problem)) return;

  // The true lengths may prove what their bounds could not, and make for fewer blocks.
  Problem tight = problem;
  abi::Batch& batch = tight.batch;
  batch.q.max_len = batch.kv.max_len = 0;
  for (abi::i32 b = 0; b < batch.sequences; ++b) {
    const abi::Sequence sequence = sequence_of(on_host.batch, b);
    batch.q.max_len = std::max(batch.q.max_len, sequence.q.len);
    if (sequence.q.len > 0) batch.kv.max_len = std::max(batch.kv.max_len, sequence.kv.len);
  }
  if (!search_.need_for(tight)) return;

  constexpr std::int64_t most_blocks = 1 << 24;
  const std::int64_t planes = Planes(batch, search_.program().graph[search_.program().mask].uses).count();
  std::int64_t side = 128;
  while (ceil_div(batch.q.max_len, side) * ceil_div(batch.kv.max_len, side) > ceil_div(most_blocks, planes)) side *= 2;
  const BlockMask bad =
      reporting_out_of_memory("checking reads", [&] { return masker().block_mask(tight, side, side, queue); });
  const auto found = std::ranges::find_if(bad.blocks, [](Block block) { return block != Block::empty; });
  if (found == bad.blocks.end()) return;
  const std::int64_t index = found - bad.blocks.begin();
  const std::int64_t plane = index / bad.columns / bad.rows;
  ir::Point corner = first_point(on_host.batch, plane / bad.heads, plane % bad.heads);
  corner.q += index / bad.columns % bad.rows * side;
  corner.kv += index % bad.columns * side;
  report_in_block(on_host, corner, side);
}

void ReadCheck::report_in_block(const Problem& on_host, ir::Point corner, std::int64_t side) const {
  const ir::Program& program = search_.program();
  std::vector<ir::Id> indices;
  for (const passes::AxisRead& read : search_.suspects()) indices.push_back(read.index);
  ir::Interpreter is_bad(program.graph, program.mask, on_host.arguments);
  ir::Interpreter values(program.graph, indices, on_host.arguments);

  for (ir::Point at = corner; at.q < std::min(corner.q + side, at.q_offset + at.q_len); ++at.q) {
    for (at.kv = corner.kv; at.kv < std::min(corner.kv + side, at.kv_offset + at.kv_len); ++at.kv) {
      if (is_bad.run(at).integer == 0) continue;
      values.run(at);
      for (const passes::AxisRead& read : search_.suspects()) {
        const std::int64_t size = std::get<Tensor>(on_host.arguments[read.parameter]->held).shape[read.axis];
        const std::int64_t index = values[read.index].integer;
        if (index < size && (index >= -size || read.takes_any_negative)) continue;
        raise({Cause::bad_read, subject_of(graph_, read.parameter), static_cast<abi::i32>(at.b)},
              fmt::format(": at b = {}, h = {}, q = {}, kv = {}: index {} is out of range on axis {}, whose size is {}",
                          at.b, at.h, at.q, at.kv, index, read.axis, size));
      }
    }
  }
  fail(ErrorCode::internal, "the interpreter finds no bad read where compiled code found one");
}

void ReadCheck::check_rows(const Problem& on_host) const {
  for (const ir::Id id : rows_) {
    const ir::Node& node = graph_[id];
    const std::span indices(node.args.begin(), node.args.end() - 1);
    ir::Interpreter interpreter(graph_, indices, on_host.arguments);
    ir::Uses uses = 0;
    for (const ir::Id index : indices) uses |= graph_[index].uses;
    const Planes planes(on_host.batch, uses);
    ir::Row checked;
    for (std::int64_t plane = 0; plane < planes.count(); ++plane) {
      const ir::Point at = first_point(on_host.batch, planes[plane].first, planes[plane].second);
      if (at.q_len == 0 || at.kv_len == 0) continue;
      interpreter.run(at);
      std::array<std::int64_t, Tensor::max_rank> values{};
      std::ranges::transform(indices, values.begin(), [&](ir::Id index) { return interpreter[index].integer; });
      const ir::Row row = ir::row_of(std::get<Tensor>(on_host.arguments[node.imm]->held), values);
      if (std::exchange(checked, row) == row) continue;
      for (std::int64_t i = 1; i < row.length; ++i) {
        if (row[i].integer >= row[i - 1].integer) continue;
        raise({Cause::row_decreases, subject_of(graph_, node.imm), static_cast<abi::i32>(at.b)},
              fmt::format(": it decreases at index {}", i));
      }
    }
  }
}

const PageCheck::Bounded& PageCheck::bounded() const {
  return bounded_.get([&] {
    auto made = std::make_unique<Bounded>(Bounded{written_, {}});
    const ir::Id simple = passes::simplify(made->graph, mask_);
    passes::Builder builder(made->graph);
    made->may_keep = passes::may_keep_by_corners(made->graph, passes::bound_tiles(builder[simple]));
    return made;
  });
}

void PageCheck::check(const Problem& problem, const Operands& operands) const {
  if (operands.pages.data == nullptr) return;
  const std::int64_t page_size = operands.k.row_count;
  const std::int64_t heads = Planes(problem.batch, written_[mask_].uses).heads;
  std::optional<ir::Interpreter> may_keep, keeps;
  for (abi::i32 b = 0; b < problem.batch.sequences; ++b) {
    ir::Point at = first_point(problem.batch, b, 0);
    const auto is_missing = [&](std::int64_t key) { return !index_of(operands.k, operands.pages, b, 0, key); };
    for (std::int64_t first = 0, end = 0; at.q_len > 0 && first < at.kv_len; first = end + page_size) {
      for (end = first; end < at.kv_len && is_missing(end);) end += page_size;
      if (end == first) continue;
      if (!keeps) {
        may_keep.emplace(bounded().graph, bounded().may_keep, problem.arguments);
        keeps.emplace(written_, mask_, problem.arguments);
      }
      at.q_first = at.q_offset;
      at.q_last = at.q_offset + at.q_len - 1;
      at.kv_first = at.kv_offset + first;
      at.kv_last = at.kv_offset + std::min(end, at.kv_len) - 1;
      for (at.h = 0; at.h < heads; ++at.h) {
        if (!keeps_any(*may_keep, *keeps, at)) continue;
        raise({Cause::bad_page, 0, b}, fmt::format(": entries {} to {} are not among its {} pages", first / page_size,
                                                   end / page_size - 1, operands.k.outer_count));
      }
    }
  }
}

}  // namespace maskl::runtime
