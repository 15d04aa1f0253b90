// Branches and calls.
#include <cstring>

#include "emulator/instructions/decoders.hpp"

namespace maskl::emulator {
namespace {

/// Arguments and results travel in local memory.
void emit_local_copy(Statement& s, Reg to, Reg from, u32 bytes) {
  s.emit([=](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](u32 lane) {
      std::memcpy(warp.locate_local(warp[to][lane], bytes, lane), warp.locate_local(warp[from][lane], bytes, lane),
                  bytes);
    });
  });
}

void decode_call(Statement& s) {
  const std::size_t name = s.operand(0).callee != nullptr ? 0 : 1;
  const Callee* callee = s.operand(name).callee;
  if (callee == nullptr) s.unsupported();
  for (std::size_t i = 0; i < callee->parameters.size(); ++i) {
    const Span& parameter = callee->parameters[i];
    emit_local_copy(s, s.constant(parameter.address), s.operand(name + 1).regs.at(i), parameter.bytes);
  }
  s.emit([link = callee->link, label = callee->label](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](u32 lane) { warp[link][lane] = warp.place() + 1; });
    warp.jump(lanes, warp.kernel.labels[label]);
  });
  if (name == 1) emit_local_copy(s, s[0], s.constant(callee->result->address), callee->result->bytes);
}

void emit_return(Statement& s, Reg link) {
  s.emit([link](Warp& warp, Lanes lanes) {
    while (lanes != 0) {
      const u64 target = warp[link][std::countr_zero(lanes)];
      Lanes together = 0;
      for_each_lane(lanes, [&](u32 lane) { together |= Lanes{warp[link][lane] == target} << lane; });
      warp.jump(together, target);
      lanes &= ~together;
    }
  });
}

}  // namespace

bool decode_control(Statement& s) {
  if (s.opcode == "bra" && s.operand(0).label) {
    s.emit([label = *s.operand(0).label](Warp& warp, Lanes lanes) { warp.jump(lanes, warp.kernel.labels[label]); });
  } else if (s.opcode == "call") {
    decode_call(s);
  } else if (s.opcode == "ret" || s.opcode == "exit") {
    emit_return(s, s.opcode == "ret" ? s.link : s.constant(exited));
  } else if (s.opcode == "trap") {
    s.emit([](Warp&, Lanes) { fault("the kernel trapped"); });
  } else {
    return false;
  }
  s.ignore({"uni"});
  return true;
}

}  // namespace maskl::emulator
