// The tensor cores' products, and the moves of 8 x 8 matrices that feed them. In such a matrix of 16-bit elements, lane
// l holds columns 2 * (l % 4) and the next of row l / 4.
#include <algorithm>
#include <cstring>

#include "core/floats.hpp"
#include "emulator/instructions/lanewise.hpp"
#include "emulator/machine/block.hpp"
#include "emulator/machine/tensor_map.hpp"
#include "emulator/ptx/tokens.hpp"

namespace maskl::emulator {
namespace {

constexpr u32 side = 8;
constexpr u32 row_bytes = side * sizeof(u16);
constexpr u32 warp_rows = 16;
constexpr u32 most_columns = 256;
constexpr u32 most_depth = 16;

using Square = std::array<u16, side * side>;

Square square_in(const Row& row) {
  std::array<u32, warp_size> pairs;
  std::copy(row.begin(), row.end(), pairs.begin());
  return std::bit_cast<Square>(pairs);
}

void put(const Square& square, Row& row) {
  const auto pairs = std::bit_cast<std::array<u32, warp_size>>(square);
  std::copy(pairs.begin(), pairs.end(), row.begin());
}

Square transposed(const Square& square) {
  Square result;
  for (u32 row = 0; row < side; ++row) {
    for (u32 column = 0; column < side; ++column) result[row * side + column] = square[column * side + row];
  }
  return result;
}

void require_whole_warp(Lanes lanes) {
  if (lanes != all_lanes) fault("only lanes {:#x} run an instruction that needs the whole warp", lanes);
}

/// How 16 bits of an operand are read. A product in e4m3 is the sum of two, which take one byte each.
enum class Format : u8 { f16, bf16, low_e4m3, high_e4m3 };

/// One warp's 16 rows of a product.
class Product {
 public:
  Product(Format format, u32 depth) : format_(format), depth_(depth) {}

  /// The square's rows run along the depth.
  void set_a(u32 first_row, u32 first_k, const Square& square) {
    const std::array<float, side* side> values = widened(transposed(square));
    for (u32 k = 0; k < side; ++k) {
      std::memcpy(reinterpret_cast<float*>(&a_[first_k + k]) + first_row, &values[k * side], side * sizeof(float));
    }
  }
  void set_a(Warp& warp, const std::vector<Reg>& regs) {
    for (u32 i = 0; i < depth_ / 4; ++i) set_a(i % 2 * side, i / 2 * side, square_in(warp[regs[i]]));
  }

  /// Multiplies by eight columns of B, and puts the sums with four accumulators.
  void accumulate(Warp& warp, const std::array<Square, 2>& b, bool b_is_transposed, const Reg* from,
                  const Reg* to) const {
    Column sums[side]{};
    for (u32 half = 0; half < depth_ / side; ++half) {
      const std::array<float, side* side> values = widened(b[half]);
      for (u32 k = 0; k < side; ++k) {
#pragma GCC unroll 8
        for (u32 n = 0; n < side; ++n) {
          sums[n] += a_[half * side + k] * values[b_is_transposed ? k * side + n : n * side + k];
        }
      }
    }
    std::array<std::array<float, warp_size>, 4> results;
    for (u32 i = 0; i < 4; ++i) {
      for (u32 row = 0; row < side; ++row) {
#pragma GCC unroll 4
        for (u32 pair = 0; pair < 4; ++pair) results[i][4 * row + pair] = sums[2 * pair + i % 2][i / 2 * side + row];
      }
      if (from == nullptr) continue;
      const Row& addends = warp[from[i]];
      for (u32 lane = 0; lane < warp_size; ++lane) results[i][lane] += from_register<float>(addends[lane]);
    }
    for (u32 i = 0; i < 4; ++i) {
      Row& result = warp[to[i]];
      for (u32 lane = 0; lane < warp_size; ++lane) result[lane] = std::bit_cast<u32>(results[i][lane]);
    }
  }

 private:
  using Column = float __attribute__((vector_size(warp_rows * sizeof(float))));

  std::array<float, side * side> widened(const Square& square) const {
    std::array<float, side * side> values;
    if (format_ == Format::bf16) {
      for (u32 i = 0; i < square.size(); ++i) values[i] = float_from_bf16(square[i]);
    } else if (format_ == Format::f16) {
      for (u32 i = 0; i < square.size(); ++i) values[i] = float_from_f16(square[i]);
    } else {
      const u32 shift = format_ == Format::low_e4m3 ? 0 : 8;
      for (u32 i = 0; i < square.size(); ++i) values[i] = float_from_e4m3(square[i] >> shift);
    }
    return values;
  }

  Format format_;
  u32 depth_;
  Column a_[most_depth];
};

/// Takes the types of the accumulators, A and B.
Format take_format(Statement& s) {
  s.take_one({"f32"});
  const bool is_brain = s.take_one({"f16", "bf16"}) != 0;
  s.take_one({is_brain ? "bf16" : "f16"});
  return is_brain ? Format::bf16 : Format::f16;
}

/// m16n8k8. Lane l holds depths l % 4 and 4 more, of line l / 4 and in A also of 8 more.
void decode_tf32_mma(Statement& s) {
  s.ignore({"row", "col", "f32", "tf32", "f32"});
  s.emit([d = s.operand(0).regs, a = s.operand(1).regs, b = s.operand(2).regs, c = s.operand(3).regs](Warp& warp,
                                                                                                      Lanes lanes) {
    require_whole_warp(lanes);
    using Line = float __attribute__((vector_size(side * sizeof(float))));
    const auto tf32 = [&](Reg reg, u32 lane) {
      return std::bit_cast<float>(static_cast<u32>(warp[reg][lane]) & 0xffffe000U);
    };
    Line right[side];
    for (u32 i = 0; i < side * side; ++i) right[i % side][i / side] = tf32(b[i % side / 4], i / side * 4 + i % 4);
    Line sums[warp_rows]{};
    for (u32 row = 0; row < warp_rows; ++row) {
      for (u32 k = 0; k < side; ++k) sums[row] += tf32(a[k / 4 * 2 + row / side], row % side * 4 + k % 4) * right[k];
    }
    for (u32 i = 0; i < 4; ++i) {
      for (u32 lane = 0; lane < warp_size; ++lane) {
        const float sum = sums[i / 2 * side + lane / 4][lane % 4 * 2 + i % 2] + from_register<float>(warp[c[i]][lane]);
        warp[d[i]][lane] = std::bit_cast<u32>(sum);
      }
    }
  });
}

void decode_mma(Statement& s) {
  const u32 depth = s.take_one({"m16n8k8", "m16n8k16"}) == 0 ? 8 : 16;
  if (depth == 8 && s.take("tf32")) return decode_tf32_mma(s);
  const Format format = take_format(s);
  s.ignore({"row", "col", "f32"});
  s.emit([=, d = s.operand(0).regs, a = s.operand(1).regs, b = s.operand(2).regs, c = s.operand(3).regs](Warp& warp,
                                                                                                         Lanes lanes) {
    require_whole_warp(lanes);
    Product product(format, depth);
    product.set_a(warp, a);
    product.accumulate(warp, {square_in(warp[b.front()]), square_in(warp[b.back()])}, false, c.data(), d.data());
  });
}

/// An operand of wgmma in shared memory, in one of the PTX manual's canonical layouts.
class SharedOperand {
 public:
  SharedOperand(Warp& warp, Reg descriptor, bool is_transposed) : warp_(warp), is_transposed_(is_transposed) {
    const Row& row = warp[descriptor];
    const u64 bits = row[0];
    if (std::count(row.begin(), row.end(), bits) != warp_size) fault("a matrix descriptor differs between lanes");
    constexpr u64 understood = 0xc0003fff3fff3fff;
    if ((bits & ~understood) != 0) fault("the matrix descriptor {:#x} sets a base offset or reserved bits", bits);
    start_ = (bits & 0x3fff) * row_bytes;
    leading_ = (bits >> 16 & 0x3fff) * row_bytes;
    stride_ = (bits >> 32 & 0x3fff) * row_bytes;
    swizzle_ = std::array{16, 128, 64, 32}[bits >> 62];
  }

  /// The `band`th eight rows of A or columns of B, in one half of the depth. What is unwritten or races reads as NaN
  /// and is no fault, since a kernel may start products whose results it drops.
  Square square(u32 band, u32 half) const {
    const u32 first = start_ + offset_of(band, half);
    const Event event{{Agent::products, warp_.index}, warp_.product_groups + 1};
    Square result;
    for (u32 row = 0; row < side; ++row) {
      const u32 address = swizzled(first + row * swizzle_, swizzle_);
      const std::byte* data = warp_.block.shared_at(address, row_bytes, row_bytes);
      if (warp_.block.races.is_settled(address, row_bytes, warp_.known)) {
        warp_.block.races.read(address, row_bytes, warp_.known, event, Proxy::asynchronous);
        std::memcpy(&result[row * side], data, row_bytes);
      } else {
        std::fill_n(&result[row * side], side, static_cast<u16>(poison));
      }
    }
    return result;
  }

 private:
  u32 offset_of(u32 band, u32 half) const {
    const u32 chunks = swizzle_ / row_bytes;
    if (chunks == 1) return band * stride_ + half * leading_;
    if (!is_transposed_) return band * stride_ + half * row_bytes;
    return band % chunks * row_bytes + band / chunks * leading_ + half * stride_;
  }

  Warp& warp_;
  bool is_transposed_;
  u32 start_;
  u32 leading_;
  u32 stride_;
  u32 swizzle_;
};

/// The tensor cores keep 14 significant bits of a sum of products in e4m3.
void truncate_sums(Warp& warp, const std::vector<Reg>& sums) {
  for (const Reg reg : sums) {
    for (u64& bits : warp[reg]) bits &= ~low_bits(10);
  }
}

/// The result is there at once: ptxas reports any early use of the registers, and waits for it. The operands in shared
/// memory count as being read until the group is waited for.
void decode_warpgroup_product(Statement& s) {
  const std::string_view shape = s.take_prefixed("m64n").value_or("");
  const bool is_e4m3 = shape.ends_with("k32");
  if (!is_e4m3 && !shape.ends_with("k16")) s.unsupported();
  const u32 columns = value_of(shape.substr(0, shape.size() - 3));
  if (is_e4m3) {
    for (const std::string_view type : {"f32", "e4m3", "e4m3"}) s.take_one({type});
  }
  const std::vector<Format> formats =
      is_e4m3 ? std::vector{Format::low_e4m3, Format::high_e4m3} : std::vector{take_format(s)};
  const std::vector<Reg>& d = s.operand(0).regs;
  if (columns > most_columns || d.size() != columns / 2 || s[4] != s.constant(1) || s[5] != s.constant(1))
    s.unsupported();
  const bool a_is_transposed = s.operands.size() == 8 && s[6] != s.constant(0);
  const bool b_is_transposed = !is_e4m3 && s[s.operands.size() - 1] != s.constant(0);
  s.emit([=, a = s.operand(1).regs, b_descriptor = s[2], adds = s[3]](Warp& warp, Lanes lanes) {
    require_whole_warp(lanes);
    for (const Format format : formats) {
      Product product(format, most_depth);
      if (a.size() == 1) {
        const SharedOperand in_shared(warp, a[0], a_is_transposed);
        for (u32 i = 0; i < 4; ++i) {
          const Square square = in_shared.square(warp.index % warpgroup_warps * 2 + i % 2, i / 2);
          product.set_a(i % 2 * side, i / 2 * side, a_is_transposed ? transposed(square) : square);
        }
      } else {
        product.set_a(warp, a);
      }
      const SharedOperand b(warp, b_descriptor, b_is_transposed);
      const bool keeps_sums = format == Format::high_e4m3 || warp.where_true(adds) != 0;
      for (u32 band = 0; band < columns / side; ++band) {
        const Reg* sums = &d[4 * band];
        product.accumulate(warp, {b.square(band, 0), b.square(band, 1)}, b_is_transposed, keeps_sums ? sums : nullptr,
                           sums);
      }
    }
    if (is_e4m3) truncate_sums(warp, d);
  });
}

void decode_wgmma(Statement& s) {
  if (s.take("fence")) {
    emit_warpgroup_meeting(s);
  } else if (s.take("commit_group")) {
    s.emit([](Warp& warp, Lanes) { ++warp.product_groups; });
  } else if (s.take("wait_group")) {
    s.emit([kept = s[0]](Warp& warp, Lanes) {
      u32& finished = warp.known[{Agent::products, warp.index}];
      finished = std::max<i64>(finished, i64{warp.product_groups} - static_cast<i64>(warp[kept][0]));
    });
  } else {
    s.take_one({"mma_async"});
    decode_warpgroup_product(s);
  }
}

void decode_matrix_access(Statement& s) {
  const bool loads = s.opcode == "ldmatrix";
  s.take_one({"m8n8"});
  s.take_one({"b16"});
  s.take_one({"x1", "x2", "x4"});
  s.emit([loads, space = s.take_space(), transposes = s.take("trans"), regs = s.operand(loads ? 0 : 1).regs,
          base = s[loads ? 1 : 0], offset = s.operand(loads ? 1 : 0).offset](Warp& warp, Lanes lanes) {
    require_whole_warp(lanes);
    const Row addresses = warp[base];
    for (u32 i = 0; i < regs.size(); ++i) {
      Square square = square_in(warp[regs[i]]);
      if (transposes && !loads) square = transposed(square);
      for (u32 row = 0; row < side; ++row) {
        const u32 lane = i * side + row;
        void* held = &square[row * side];
        void* data =
            warp.locate(space, addresses[lane] + offset, row_bytes, lane, loads ? Access::read : Access::write);
        std::memcpy(loads ? held : data, loads ? data : held, row_bytes);
      }
      if (loads) put(transposes ? transposed(square) : square, warp[regs[i]]);
    }
  });
}

void decode_transposition(Statement& s) {
  s.ignore({"m8n8", "trans", "b16"});
  s.emit([to = s[0], from = s[1]](Warp& warp, Lanes lanes) {
    require_whole_warp(lanes);
    put(transposed(square_in(warp[from])), warp[to]);
  });
}

}  // namespace

bool decode_matrix(Statement& s) {
  const std::string_view op = s.opcode;
  if (op != "mma" && op != "wgmma" && op != "ldmatrix" && op != "stmatrix" && op != "movmatrix") return false;
  s.ignore({"sync", "aligned"});
  s.gather_warp();
  if (op == "mma") decode_mma(s);
  if (op == "wgmma") decode_wgmma(s);
  if (op == "ldmatrix" || op == "stmatrix") decode_matrix_access(s);
  if (op == "movmatrix") decode_transposition(s);
  return true;
}

}  // namespace maskl::emulator
