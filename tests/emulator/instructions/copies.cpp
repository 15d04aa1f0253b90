// Asynchronous copies. Those in groups end only when they are waited for, and the others when the scheduler says.
#include <algorithm>
#include <cstring>

#include "emulator/instructions/decoders.hpp"
#include "emulator/machine/block.hpp"
#include "emulator/machine/memory.hpp"
#include "emulator/machine/tensor_map.hpp"

namespace maskl::emulator {
namespace {

constexpr u32 piece_bytes = Transfer::piece_bytes;

u64 address_in(Warp& warp, const Operand& operand, u32 lane) { return warp[operand.regs[0]][lane] + operand.offset; }

void decode_small_copy(Statement& s) {
  s.take_one({"ca", "cg"});
  const bool has_policy = s.take("L2::cache_hint");
  s.take_prefixed("L2::");
  s.take_one({"global"});
  s.take_one({"shared", "shared::cta"});
  const Reg source_size = s.operands.size() > (has_policy ? 4 : 3) ? s[3] : s[2];
  s.emit([=, to = s.operand(0), from = s.operand(1), size = s[2]](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](u32 lane) {
      const u32 shared = address_in(warp, to, lane);
      const u32 bytes = warp[size][lane];
      const u32 valid = warp[source_size][lane];
      if (valid > bytes) fault("a copy of {} bytes has a source of {}", bytes, valid);
      const u64 source = address_in(warp, from, lane);
      if (source % bytes != 0) fault("address {:#x} is not a multiple of {}", source, bytes);
      warp.block.shared_at(shared, bytes, bytes);
      warp.block.races.write(shared, bytes, warp.known, unfinished_copy, Proxy::generic);
      std::byte* global = valid == 0 ? nullptr : warp.locate_global(source, valid, bytes, Access::read);
      Transfer transfer{shared, bytes, {{shared, valid, global}}};
      transfer.start_load();
      warp.loads.add(lane, std::move(transfer));
    });
  });
}

Transfer transfer_of_bytes(Warp& warp, u32 shared, u64 address, u32 bytes, Access access) {
  if (bytes % piece_bytes != 0) fault("a bulk copy's size, {}, is not a multiple of {}", bytes, piece_bytes);
  warp.block.shared_at(shared, bytes, piece_bytes);
  std::byte* global = warp.locate_global(address, bytes, piece_bytes, access);
  Transfer transfer{shared, bytes};
  for (u32 done = 0; done < bytes; done += piece_bytes) {
    transfer.pieces.push_back({shared + done, piece_bytes, global + done});
  }
  return transfer;
}

TensorMap map_in(Warp& warp, const Operand& operand, u32 lane) {
  constexpr u32 alignment = 64;
  const u64 address = address_in(warp, operand, lane);
  if (address - static_cast<u32>(address) == local_window) fault("a tensor map cannot be in local memory");
  TensorMap map;
  warp.locate(Space::generic, address + alignment, alignment, lane, Access::read);
  std::memcpy(&map, warp.locate(Space::generic, address, alignment, lane, Access::read), sizeof(map));
  if (map.validity != TensorMap::mark) fault("cuTensorMapEncodeTiled did not make this tensor map");
  if (map.rank + 1U != operand.regs.size()) fault("the tensor map has {} axes", map.rank);
  return map;
}

using Corner = std::array<i64, TensorMap::most_axes>;

/// Where one of a box's rows would be at column 0, unless it lies outside the tensor.
std::optional<u64> row_address(const TensorMap& map, const Corner& corner, u32 row) {
  u64 address = map.address;
  for (u32 axis = 1; axis < map.rank; row /= map.box[axis++]) {
    const auto index = static_cast<u64>(corner[axis] + row % map.box[axis]);
    if (index >= map.extents[axis]) return std::nullopt;
    address += index * map.strides[axis];
  }
  return address;
}

Transfer transfer_of_box(Warp& warp, u32 shared, const Operand& tensor, u32 lane, Access access) {
  const TensorMap map = map_in(warp, tensor, lane);
  Corner corner{};
  u32 bytes = map.strides[0];
  for (u32 axis = 0; axis < map.rank; ++axis) {
    corner[axis] = static_cast<i32>(warp[tensor.regs[1 + axis]][lane]);
    if (access != Access::read && corner[axis] < 0) fault("a stored box starts at {}", corner[axis]);
    bytes *= map.box[axis];
  }
  const auto element_bytes = static_cast<i64>(map.strides[0]);
  if (corner[0] * element_bytes % piece_bytes != 0) fault("a box cannot start at column {}", corner[0]);
  warp.block.shared_at(shared, bytes, 128);

  Transfer transfer{shared, bytes};
  transfer.pieces.reserve(bytes / piece_bytes);
  const u32 row_bytes = map.box[0] * element_bytes;
  for (u32 row = 0; row < bytes / row_bytes; ++row) {
    const std::optional<u64> address = row_address(map, corner, row);
    for (u32 done = 0; done < row_bytes; done += piece_bytes) {
      const i64 offset = corner[0] * element_bytes + done;
      const i64 left = address && offset >= 0 ? static_cast<i64>(map.extents[0]) * element_bytes - offset : 0;
      const u32 valid = std::clamp<i64>(left, 0, piece_bytes);
      transfer.pieces.push_back(
          {swizzled(shared + row * row_bytes + done, map.swizzle_bytes), valid,
           valid == 0 ? nullptr : warp.locate_global(*address + offset, valid, piece_bytes, access)});
    }
  }
  return transfer;
}

void decode_bulk_copy(Statement& s) {
  const bool is_tensor = s.take("tensor");
  s.ignore({"1d", "2d", "3d", "4d", "5d", "tile", "L2::cache_hint", "global", "shared::cta", "shared::cluster"});
  if (s.take("prefetch")) {
    s.take_one({"L2"});
    if (is_tensor) {
      s.emit([tensor = s.operand(0)](Warp& warp, Lanes lanes) { map_in(warp, tensor, std::countr_zero(lanes)); });
    }
    return;
  }
  const bool loads = s.take_one({"bulk_group", "mbarrier::complete_tx::bytes"}) != 0;
  const Access access = loads ? Access::read : Access::write;
  const Reg size = is_tensor ? sink_register : s[2];
  const Operand barrier = loads ? s.operand(is_tensor ? 2 : 3) : Operand{};
  s.emit([=, near = s.operand(loads ? 0 : 1), far = s.operand(loads ? 1 : 0)](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](u32 lane) {
      const u32 shared = address_in(warp, near, lane);
      Transfer transfer = is_tensor
                              ? transfer_of_box(warp, shared, far, lane, access)
                              : transfer_of_bytes(warp, shared, address_in(warp, far, lane), warp[size][lane], access);
      const u32 bytes = transfer.bytes;
      Block& block = warp.block;
      if (loads) {
        block.races.write(shared, bytes, warp.known, unfinished_copy, Proxy::asynchronous);
        transfer.start_load();
        block.loads.push_back({std::move(transfer), &block.mbarrier(address_in(warp, barrier, lane))});
      } else {
        const Event event{{Agent::stores, warp.index}, warp.stores.add(lane, std::move(transfer))};
        block.races.read(shared, bytes, warp.known, event, Proxy::asynchronous);
      }
    });
  });
}

void emit_wait_for_loads(Statement& s, Reg kept) {
  s.emit([kept](Warp& warp, Lanes lanes) {
    for (const CopyGroups::Copy& copy : warp.loads.take(lanes, warp[kept][0])) {
      copy.transfer.finish_load(warp.block.shared.get());
      warp.block.races.finish_write(copy.transfer.shared, copy.transfer.bytes, warp.now());
    }
  });
}

/// The copies then end as bulk ones do.
void emit_arrival_of_loads(Statement& s) {
  s.take_one({"arrive"});
  s.ignore({"shared", "shared::cta", "b64"});
  s.emit([operand = s.operand(0)](Warp& warp, Lanes lanes) {
    Mbarrier& barrier = warp.block.mbarrier(address_in(warp, operand, std::countr_zero(lanes)));
    warp.loads.commit(lanes);
    for (CopyGroups::Copy& copy : warp.loads.take(lanes, 0)) {
      barrier.expect(copy.transfer.bytes);
      warp.block.loads.push_back({std::move(copy.transfer), &barrier});
    }
  });
}

void emit_wait_for_stores(Statement& s) {
  s.ignore({"read"});
  s.emit([kept = s[0]](Warp& warp, Lanes lanes) {
    for (const CopyGroups::Copy& copy : warp.stores.take(lanes, warp[kept][0])) {
      copy.transfer.finish_store(warp.block.shared.get());
      u32& finished = warp.known[{Agent::stores, warp.index}];
      finished = std::max(finished, copy.number);
    }
  });
}

void emit_commit(Statement& s, bool is_bulk) {
  s.emit([is_bulk](Warp& warp, Lanes lanes) { (is_bulk ? warp.stores : warp.loads).commit(lanes); });
}

}  // namespace

bool decode_copy(Statement& s) {
  if (s.opcode != "cp" || !s.take("async")) return false;
  const bool is_bulk = s.take("bulk");
  if (s.take("commit_group")) {
    emit_commit(s, is_bulk);
  } else if (s.take("mbarrier")) {
    emit_arrival_of_loads(s);
  } else if (s.take("wait_all")) {
    emit_commit(s, false);
    emit_wait_for_loads(s, s.constant(0));
  } else if (s.take("wait_group")) {
    is_bulk ? emit_wait_for_stores(s) : emit_wait_for_loads(s, s[0]);
  } else {
    is_bulk ? decode_bulk_copy(s) : decode_small_copy(s);
  }
  return true;
}

}  // namespace maskl::emulator
