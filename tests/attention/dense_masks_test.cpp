// Masks that read a byte for each pair, from tables in the layouts that a planner loads in different ways.
#include <array>
#include <random>

#include "attention/harness/gradients.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

using Index = std::int64_t;

struct Layout {
  const char* name;
  Index rows, columns;
  bool is_column_major = false;
  Index pitch_multiple = 16;
  Index skipped_bytes = 0;
  Index step = 1;
};

constexpr std::array layouts{Layout{"aligned", 144, 272},
                             Layout{"column-major", 272, 144, true},
                             Layout{"odd sizes in padded rows", 203, 149},
                             Layout{"odd sizes in padded columns", 149, 203, true, 8},
                             Layout{"odd strides", 131, 141, false, 1},
                             Layout{"a misaligned start", 80, 160, false, 16, 3},
                             Layout{"every other byte", 80, 144, false, 16, 0, 2},
                             Layout{"one query", 1, 400}};

/// Two planes. Regions of 128 x 128 are random, or all zeros or none but for one pair at most. Padding is never 0.
Tensor table_in(Arena& arena, const Layout& layout, DType dtype, Index more_rows = 0, Index more_columns = 0) {
  const Index rows = layout.rows + more_rows, columns = layout.columns + more_columns;
  const Index outer = layout.is_column_major ? columns : rows, inner = layout.is_column_major ? rows : columns;
  const Index pitch = (inner * layout.step + layout.skipped_bytes + layout.pitch_multiple - 1) / layout.pitch_multiple;
  Tensor table = arena.filled(DType::u8, {2, outer, pitch * layout.pitch_multiple}, 0xff);
  table = slice(table, 2, layout.skipped_bytes, layout.skipped_bytes + inner);
  table.strides[2] = layout.step;
  if (layout.is_column_major) table = table.transposed(1, 2);

  constexpr std::array nonzero{1, 2, 3, 0x10, 0x7f, 0x80, 0x81, 0xff};
  std::mt19937 random(static_cast<unsigned>(rows + columns + static_cast<Index>(dtype)));
  auto* bytes = static_cast<unsigned char*>(table.data);
  for (Index plane = 0; plane < 2; ++plane) {
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < columns; ++j) {
        const Index kind = (2 * plane + i / 128 + 2 * (j / 128)) % 5;
        const bool is_odd_one = kind > 2 && i % 128 == 77 && j % 128 == 13;
        const bool is_set = kind == 0 ? random() % 2 == 0 : (kind % 2 == 0) != is_odd_one;
        bytes[plane * table.strides[0] + i * table.strides[1] + j * table.strides[2]] =
            static_cast<unsigned char>(is_set ? nonzero[random() % nonzero.size()] : 0);
      }
    }
  }
  table.dtype = dtype;
  return table;
}

int byte_at(const Tensor& table, Index plane, Index i, Index j) {
  const Index offset = plane * table.strides[0] + i * table.strides[1] + j * table.strides[2];
  const int byte = static_cast<const unsigned char*>(table.data)[offset];
  return table.dtype == DType::i8 && byte > 127 ? byte - 256 : byte;
}

Inputs inputs_for(Arena& arena, const Layout& layout) {
  Inputs in = arena.inputs(
      {.q_len = layout.rows, .kv_len = layout.columns, .batch = 2, .heads = 1, .dim = 64, .dtype = DType::f16});
  in.q_offset = 0;
  return in;
}

/// In f16, one wrong pair in a head is far outside the bound.
void check_blocks_and_training(Arena& arena, const Attention& attention, const Inputs& in, const Oracle& keeps) {
  for (const auto& [rows, columns] : {std::pair{128, 128}, {16, 16}, {200, 304}, {5, 7}}) {
    CAPTURE(rows, columns);
    const BlockMaskOptions options{.block_rows = rows, .block_columns = columns};
    CHECK(fault_in(attention.block_mask(arena.send(in), options), options, 1, Sizes(2, in.q.shape[2]),
                   Sizes(2, in.k.shape[2]), keeps) == no_fault);
  }
  const Gradients gradients = poisoned_gradients(arena, in);
  const Outputs outputs = train(arena, attention, in, gradients);
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
}

}  // namespace

TEST_CASE("a dense bool mask keeps every byte but 0, in any layout", "[dense_masks]") {
  const Attention attention = compile({.mask = "m[b, q, kv]"});
  for (const Layout& layout : layouts) {
    DYNAMIC_SECTION(layout.name) {
      Arena arena;
      const Tensor m = table_in(arena, layout, DType::boolean);
      Inputs in = inputs_for(arena, layout);
      in.params = {{"m", m}};
      check_blocks_and_training(arena, attention, in,
                                [&](Index b, Index, Index i, Index j) { return byte_at(m, b, i, j) != 0; });
    }
  }
}

TEST_CASE("dense tables are read from any offset, inside a larger mask", "[dense_masks]") {
  const Attention attention =
      compile({.mask = "kv <= q + 100 && (m[b, q - q_offset, kv - kv_offset] || level[0, q, kv] > b + 2)"});
  for (const Index offset : {32, 8, 5}) {
    DYNAMIC_SECTION("offset " << offset) {
      Arena arena;
      const Layout& layout = layouts[offset == 8 ? 1 : 0];
      const Tensor m = table_in(arena, layout, DType::boolean);
      const Tensor level = table_in(arena, layouts[0], DType::i8, 176, 48);
      Inputs in = inputs_for(arena, layout);
      in.params = {{"m", m}, {"level", level}};
      in.q_offset = offset;
      in.kv_offset = offset / 16 * 16;
      check_blocks_and_training(arena, attention, in, [&](Index b, Index, Index i, Index j) {
        const Index q = i + offset, kv = j + offset / 16 * 16;
        return kv <= q + 100 && (byte_at(m, b, i, j) != 0 || byte_at(level, 0, q, kv) > b + 2);
      });
    }
  }
}

TEST_CASE("dense tables combine, whichever axis is the query's and from whichever end", "[dense_masks]") {
  const Attention attention = compile({.mask = "(flags[b, q, kv] & 130) != 0 || m[1, kv - kv_len, q] == 0"});
  Arena arena;
  const Tensor flags = table_in(arena, layouts[0], DType::u8);
  const Tensor m = table_in(arena, layouts[1], DType::u8);
  Inputs in = inputs_for(arena, layouts[0]);
  in.params = {{"flags", flags}, {"m", m}};
  check_blocks_and_training(arena, attention, in, [&](Index b, Index, Index i, Index j) {
    return (byte_at(flags, b, i, j) & 0x82) != 0 || byte_at(m, 1, j, i) == 0;
  });
}

TEST_CASE("a dense mask stops at each sequence's length", "[dense_masks]") {
  const Attention attention = compile({.mask = "m[b, q, kv]"});
  Arena arena;
  const Tensor m = table_in(arena, layouts[0], DType::boolean);
  const Sizes q_lens{133, 61}, kv_lens{131, 259};
  Inputs in = inputs_for(arena, layouts[0]);
  in.params = {{"m", m}};
  in.q_lens = arena.list(q_lens);
  in.kv_lens = arena.list(kv_lens);
  const auto keeps = [&](Index b, Index, Index i, Index j) { return byte_at(m, b, i, j) != 0; };
  CHECK(fault_in(attention.block_mask(arena.send(in)), {}, 1, q_lens, kv_lens, keeps) == no_fault);
  const Gradients gradients = poisoned_gradients(arena, in);
  const Outputs outputs = train(arena, attention, in, gradients);
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
}

}  // namespace maskl::test
