#include "emulator/instructions/decoders.hpp"

namespace maskl::emulator {

void decode(Statement& s) {
  for (const auto decoder :
       {decode_move, decode_comparison, decode_conversion, decode_float, decode_integer, decode_bits, decode_access,
        decode_control, decode_collective, decode_synchronisation, decode_copy, decode_matrix}) {
    if (decoder(s)) return;
  }
  s.unsupported();
}

}  // namespace maskl::emulator
