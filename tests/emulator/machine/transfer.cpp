#include "emulator/machine/transfer.hpp"

#include <algorithm>
#include <cstring>

namespace maskl::emulator {

void Transfer::start_load() {
  for (Piece& piece : pieces) std::copy_n(piece.global, piece.valid_bytes, piece.loaded.data());
}

void Transfer::finish_load(std::byte* shared_memory) const {
  for (const Piece& piece : pieces) {
    if (!std::equal(piece.global, piece.global + piece.valid_bytes, piece.loaded.data())) {
      fault("the source of a copy to shared address {} changed while it was in flight", piece.shared);
    }
    std::memcpy(shared_memory + piece.shared, piece.loaded.data(), std::min(bytes, piece_bytes));
  }
}

void Transfer::finish_store(const std::byte* shared_memory) const {
  for (const Piece& piece : pieces) std::copy_n(shared_memory + piece.shared, piece.valid_bytes, piece.global);
}

u32 CopyGroups::add(u32 lane, Transfer transfer) {
  copies_[lane].push_back({std::move(transfer), ++issued_, committed_[lane]});
  return issued_;
}

void CopyGroups::commit(Lanes lanes) {
  for_each_lane(lanes, [&](u32 lane) { ++committed_[lane]; });
}

std::vector<CopyGroups::Copy> CopyGroups::take(Lanes lanes, u32 kept) {
  std::vector<Copy> taken;
  for_each_lane(lanes, [&](u32 lane) {
    std::vector<Copy>& copies = copies_[lane];
    auto end = copies.begin();
    for (; end != copies.end() && end->group + kept < committed_[lane]; ++end) taken.push_back(std::move(*end));
    copies.erase(copies.begin(), end);
  });
  return taken;
}

bool CopyGroups::empty() const {
  return std::all_of(copies_.begin(), copies_.end(), [](const std::vector<Copy>& copies) { return copies.empty(); });
}

}  // namespace maskl::emulator
