// Compiled code against the plain interpreter.
#include <cmath>
#include <limits>

#include "backends/cpu/backend.hpp"
#include "backends/cpu/code.hpp"
#include "compiler/ir/print.hpp"
#include "runtime/host.hpp"
#include "support/catch.hpp"
#include "support/random_program.hpp"
#include "support/written.hpp"

namespace maskl::test {
namespace {

using ir::Op;

/// Applies every operator that takes this type to every pair of the values, across lanes, as scalars, and with
/// constants on the right.
template <class Element>
void check_operators(DType dtype, const std::vector<Element>& values, const std::vector<std::int64_t>& constants = {}) {
  const std::int64_t count = std::ssize(values);
  const Value table = Tensor::view(values.data(), dtype, Device::cpu(), {count});
  const std::array arguments{&table};
  passes::Optimised program;
  ir::Graph& graph = program.graph = ir::Graph({Parameter{{"t", dtype, 1, true}}});
  program.mask.value = program.bounds.may_keep = program.bounds.must_keep = graph.boolean(true);
  program.score.value = graph.var(ir::Var::Score);

  const auto element = [&](ir::Var var) { return graph.make(Op::Load, {graph.var(var)}); };
  const auto add = [&](ir::Id value) { program.mask.tokens.push_back({passes::Side::Query, value, false}); };
  for (auto op = Op::Neg; op <= Op::ToDouble; op = static_cast<Op>(static_cast<int>(op) + 1)) {
    const ir::OpInfo& info = info_of(op);
    if ((info.takes & only(ir::type_of(dtype))) == 0 || info.arity == 0) continue;
    for (const ir::Var left : {ir::Var::Q, ir::Var::B}) {
      add(info.arity == 1 ? graph.make(op, {element(left)}) : graph.make(op, {element(left), element(ir::Var::H)}));
    }
    if (op < Op::FloorDiv || op > Op::Shr) continue;
    for (const std::int64_t constant : constants) add(graph.make(op, {element(ir::Var::Q), graph.integer(constant)}));
  }

  const cpu::Code code(program);
  cpu::Frame frame = cpu::frame_of({graph, program.mask}, graph, arguments);
  for (std::size_t i = 0; i < code.mask_tokens.size(); ++i) {
    const ir::Id value = program.mask.tokens[i].value;
    ir::Interpreter interpreter(graph, value, arguments);
    std::string fault;
    for (std::int64_t pair = 0; pair < count * count && fault.empty(); ++pair) {
      const ir::Point point{.b = pair / count, .h = pair % count, .q = pair / count};
      cpu::set_variables(frame, point);
      std::array<cpu::Cell, cpu::panel_rows> cells{};
      code.mask_tokens[i](frame.data(), point.q - 5, cells.data());
      const ir::Datum got = cpu::datum_of(graph[value].type, cells[5]);
      if (same_bits(got, interpreter.run(point))) continue;
      fault = ir::print(graph, value) + " of " + std::to_string(values[point.b]) + " and " +
              std::to_string(values[point.h]);
    }
    CAPTURE(name_of(dtype));
    CHECK(fault == no_fault);
  }
}

/// `starts` are those of two packed sequences.
abi::Axis axis_of(abi::i32 length, std::int64_t offset, const abi::i32* starts = nullptr) {
  return {starts,
          nullptr,
          length,
          starts != nullptr ? starts[2] : 0,
          {nullptr, 0, static_cast<abi::i32>(offset), abi::Offset::constant}};
}

/// Empty if every block is what the interpreter gives.
std::string fault_in_blocks(const runtime::BlockMasker& masker, const Written& program, const abi::Batch& batch,
                            std::int64_t height, std::int64_t width) {
  const BlockMask mask = masker.block_mask({batch, program.arguments}, height, width, {});
  ir::Interpreter keeps = program.interpreter(program.written.mask);
  for (int plane = 0; plane < batch.sequences * batch.heads; ++plane) {
    ir::Point at = runtime::first_point(batch, plane / batch.heads, plane % batch.heads);
    std::vector<int> seen(mask.rows * mask.columns);
    for (std::int64_t pair = 0; pair < at.q_len * at.kv_len; ++pair) {
      at.q = at.q_offset + pair / at.kv_len;
      at.kv = at.kv_offset + pair % at.kv_len;
      seen[pair / at.kv_len / height * mask.columns + pair % at.kv_len / width] |= 1 << keeps.run(at).integer;
    }
    for (std::int64_t tile = 0; tile < std::ssize(seen); ++tile) {
      const Block want = seen[tile] == 3 ? Block::partial : (seen[tile] == 2 ? Block::full : Block::empty);
      if (mask.at(at.b, at.h, tile / mask.columns, tile % mask.columns) != want) return "tile " + std::to_string(tile);
    }
  }
  return "";
}

}  // namespace

TEST_CASE("every int operator agrees with the interpreter on extreme values, in 32 and in 64 bits", "[codegen]") {
  constexpr std::int32_t most = std::numeric_limits<std::int32_t>::max();
  const std::vector<std::int64_t> constants{-7, -1, 3, 33, 64};
  check_operators<std::int8_t>(DType::i8, {-128, -64, -7, -1, 0, 1, 2, 5, 31, 32, 33, 63, 64, 127}, constants);
  check_operators<std::int32_t>(DType::i32, {-most - 1, -most, -7, -2, -1, 0, 1, 3, 31, 32, 63, 64, most - 1, most},
                                constants);
  check_operators<std::int64_t>(
      DType::i64,
      {ir::least_int, -7, -2, -1, 0, 1, 3, 63, 64, most + 1LL, (1LL << 53) + (1 << 29) + 1, ir::greatest_int},
      constants);
  check_operators<std::uint8_t>(DType::boolean, {0, 1, 2, 255});
}

TEST_CASE("every float operator gives the interpreter's bits", "[codegen]") {
  check_operators<float>(DType::f32, {NAN, -INFINITY, -1e30F, -2.5F, -1, -0.5F, -0.0F, 0, 1e-42F, 0.3F, 0.5F, 1, 1.5F,
                                      16777215, 0x1p63F, INFINITY});
  check_operators<double>(DType::f64, {NAN, -INFINITY, -1e300, -2.5, -0.0, 0, 1e-320, 0.3, 1, 1.7e9 + 0.5, 0x1p63});
  check_operators<std::uint16_t>(DType::f16, {0, 0x8000, 1, 0x83ff, 0x400, 0x3c00, 0x7bff, 0x7c00, 0xfc00, 0x7e01});
}

TEST_CASE("random masks give the interpreter's blocks, at any block size, length and offset", "[codegen][random]") {
  for (std::uint64_t seed = 0; seed < seed_count(30); ++seed) {
    const RandomProgram random = random_program(seed, {.depth = depth_of(seed)});
    CAPTURE(seed, random.mask);
    const Written program({.mask = random.mask}, random.params);
    const auto masker = cpu::make_block_masker(program.written);

    std::mt19937_64 engine(seed);
    const std::array<abi::i32, 3> starts{0, 37, 56};
    for (const auto& [height, width] : {std::pair{1, 1}, {5, 3}, {17, 8}}) {
      const ir::Point offsets = random_sequence(engine, 40);
      const abi::Axis q = axis_of(37, offsets.q_offset, height == 5 ? starts.data() : nullptr);
      const abi::Axis kv = axis_of(40, offsets.kv_offset);
      CAPTURE(height, width, offsets.q_offset, offsets.kv_offset);
      CHECK(fault_in_blocks(*masker, program, {2, 2, 1, q, kv}, height, width) == no_fault);
    }
  }
}

TEST_CASE("a mask too large to optimise still compiles, and is right", "[codegen]") {
  std::string sum = "0";
  for (int term = 1; term <= 120; ++term) sum += " + t[(q * " + std::to_string(term) + " + kv) % 7]";
  const std::array<std::int16_t, 7> table{3, -1, 4, 1, -5, 9, 2};
  const Written program({.mask = "(" + sum + ") % 3 == 0"},
                        {{"t", Tensor::view(table.data(), DType::i16, Device::cpu(), {7})}});
  const abi::Axis axis = axis_of(9, 0);
  CHECK(fault_in_blocks(*cpu::make_block_masker(program.written), program, {1, 1, 1, axis, axis}, 1, 1) == no_fault);
}

}  // namespace maskl::test
