#include <algorithm>

#include "backends/cpu/codegen/operators.hpp"
#include "core/fail.hpp"

namespace maskl::cpu {
namespace {

using ir::Op;

Reg word(std::int64_t value) { return integer(Kind::i32, value); }

/// By integer operations, because LLVM's own conversion may become a call to a library that is not there.
Reg float_from_f16(Writer& out, const Reg& half) {
  const Reg bits = out.cast("zext", half, Kind::i32);
  const Reg magnitude = out.binary("and", bits, word(0x7fff));
  const Reg bias = out.select(out.compare("sge", magnitude, word(0x7c00)), word(0x70000000), word(0x38000000));
  const Reg rebiased = out.binary("add", out.binary("shl", magnitude, word(13)), bias);
  const Reg subnormal = out.binary("fmul", out.cast("sitofp", magnitude, Kind::f32), real(Kind::f32, 0x1p-24));
  const Reg size =
      out.select(out.compare("slt", magnitude, word(0x400)), subnormal, out.cast("bitcast", rebiased, Kind::f32));
  return out.select(out.compare("eq", bits, magnitude), size, out.negate(size));
}

class TensorReader {
 public:
  TensorReader(Writer& out, const Slots& slots, std::size_t parameter, const ParamType& type)
      : out_(out),
        slots_(slots),
        parameter_(parameter),
        dtype_(type.dtype),
        last_axis_(static_cast<std::size_t>(type.rank - 1)) {}

  Reg load(std::span<const Operand> indices) { return element(locate(indices)); }

  Reg length(std::span<const Operand> indices) {
    return out_.select(locate(indices).exists, size(indices.size(), Kind::i32), word(0));
  }

  Reg contains(std::span<const Operand> row, const Reg& x) {
    const Place start = locate(row);
    const Variable found = out_.variable(out_.spread(integer(Kind::i1, 0), std::max(start.address.lanes, x.lanes)));
    out_.repeat(size(last_axis_, Kind::i64), [&](const Reg& i) {
      const Reg matches = compare(out_, Op::Eq, element({step(start.address, last_axis_, i), start.exists}), x);
      out_.set(found, out_.binary("or", out_.get(found), matches));
    });
    return out_.binary("and", out_.get(found), start.exists);
  }

  Reg segment(std::span<const Operand> row, const Reg& position) {
    const Place start = locate(row);
    const int lanes = std::max(start.address.lanes, position.lanes);
    const Variable low = out_.variable(out_.spread(word(0), lanes));
    const Variable high = out_.variable(out_.spread(length(row), lanes));
    const auto is_open = [&] { return out_.compare("slt", out_.get(low), out_.get(high)); };
    out_.loop(is_open, [&] {
      const Reg open = is_open();
      const Reg middle = out_.binary("lshr", out_.binary("add", out_.get(low), out_.get(high)), word(1));
      Reg entry = element({step(start.address, last_axis_, middle), open});
      if (entry.kind == Kind::i1) entry = out_.cast("zext", entry, Kind::i32);
      const Reg goes_up = out_.binary("and", open, compare(out_, Op::Le, entry, position));
      // Where the search is over, middle is low and high.
      out_.set(low, out_.select(goes_up, out_.binary("add", middle, word(1)), out_.get(low)));
      out_.set(high, out_.select(goes_up, out_.get(high), middle));
    });
    return out_.binary("sub", out_.get(low), word(1));
  }

 private:
  struct Place {
    Reg address;
    Reg exists;
  };

  Reg size(std::size_t axis, Kind kind) { return out_.resize(out_.slot(slots_.size(parameter_, axis)), kind); }

  Reg step(const Reg& address, std::size_t axis, const Reg& position) {
    const Reg stride = out_.slot(slots_.stride_bytes(parameter_, axis));
    const Reg wide = position.kind == Kind::i64 ? position : out_.cast("zext", position, Kind::i64);
    return out_.binary("add", address, out_.binary("mul", wide, stride));
  }

  Place locate(std::span<const Operand> indices) {
    Place place{out_.slot(slots_.value(parameter_)), integer(Kind::i1, 1)};
    for (std::size_t axis = 0; axis < indices.size(); ++axis) {
      Reg position = indices[axis].reg;
      const Reg end = size(axis, position.kind);
      if (indices[axis].range.low < 0) {
        const Reg wraps = out_.compare("slt", position, integer(position.kind, 0));
        position = out_.select(wraps, out_.binary("add", position, end), position);
      }
      place.exists = out_.binary("and", place.exists, out_.compare("ult", position, end));
      place.address = step(place.address, axis, position);
    }
    return place;
  }

  Reg element(const Place& place) {
    const Reg address = out_.select(place.exists, place.address, out_.address_of_slot(Slots::zero));
    const auto stored = [&](Kind kind) { return out_.gather(kind, address); };
    switch (dtype_) {
      case DType::boolean: return from_cell(out_, stored(Kind::i8), ir::Type::Bool);
      case DType::u8: return out_.cast("zext", stored(Kind::i8), Kind::i32);
      case DType::i8: return out_.resize(stored(Kind::i8), Kind::i32);
      case DType::i16: return out_.resize(stored(Kind::i16), Kind::i32);
      case DType::i32: return stored(Kind::i32);
      case DType::i64: return stored(Kind::i64);
      case DType::f16: return float_from_f16(out_, stored(Kind::i16));
      case DType::bf16:
        return out_.cast("bitcast", out_.binary("shl", out_.resize(stored(Kind::i16), Kind::i32), word(16)), Kind::f32);
      case DType::f32: return stored(Kind::f32);
      case DType::f64: return stored(Kind::f64);
      case DType::e4m3:
      case DType::e5m2: break;
    }
    fail(ErrorCode::binding, "a parameter cannot hold {}", name_of(dtype_));
  }

  Writer& out_;
  const Slots& slots_;
  std::size_t parameter_;
  DType dtype_;
  std::size_t last_axis_;
};

}  // namespace

Reg write_read(Writer& out, const Slots& slots, const ir::Graph& graph, const ir::Node& node,
               std::span<const Operand> operands) {
  const auto parameter = static_cast<std::size_t>(node.imm);
  if (node.op == Op::Scalar) return from_cell(out, out.slot(slots.value(parameter)), node.type);
  if (node.op >= Op::BoxMin) {
    const Reg tensor = out.slot(slots.tensor(parameter));
    return from_cell(out, call_helper(out, Slots::box_helper, node.op, operands, Kind::i64, tensor), node.type);
  }
  TensorReader tensor(out, slots, parameter, graph.parameters()[parameter].type);
  switch (node.op) {
    case Op::Load: return tensor.load(operands);
    case Op::Len: return tensor.length(operands);
    case Op::In: return tensor.contains(operands.first(operands.size() - 1), operands.back().reg);
    case Op::Segment: return tensor.segment(operands.first(operands.size() - 1), operands.back().reg);
    default: fail(ErrorCode::internal, "'{}' was not hoisted into a table", name_of(node.op));
  }
}

}  // namespace maskl::cpu
