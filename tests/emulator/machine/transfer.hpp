// An asynchronous copy between global and shared memory, from its start to its end.
#pragma once

#include <array>
#include <vector>

#include "emulator/machine/base.hpp"

namespace maskl::emulator {

struct Transfer {
  static constexpr u32 piece_bytes = 16;

  struct Piece {
    u32 shared;
    u32 valid_bytes;  ///< The rest load as zeros, and are not stored.
    std::byte* global;
    std::array<std::byte, piece_bytes> loaded{};
  };

  u32 shared;
  u32 bytes;
  std::vector<Piece> pieces{};

  void start_load();
  void finish_load(std::byte* shared_memory) const;
  void finish_store(const std::byte* shared_memory) const;
};

/// Copies that each thread commits in groups, and that end only when it waits for them.
class CopyGroups {
 public:
  struct Copy {
    Transfer transfer;
    u32 number;  ///< From 1, in the order of issue.
    u32 group;
  };

  /// Returns the copy's number.
  u32 add(u32 lane, Transfer transfer);
  void commit(Lanes lanes);
  /// Removes and returns all but these lanes' latest `kept` groups.
  std::vector<Copy> take(Lanes lanes, u32 kept);
  bool empty() const;

 private:
  std::array<std::vector<Copy>, warp_size> copies_;
  std::array<u32, warp_size> committed_{};
  u32 issued_ = 0;
};

}  // namespace maskl::emulator
