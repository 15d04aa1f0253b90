// The fingerprint of what a plan was made from, and the kernel that leaves it in the plan.
#pragma once

#include "audit/tasks.cuh"

namespace maskl::device {

template <class Element>
MASKL_INLINE u64 bits_at(const Element* element) {
  if constexpr (sizeof(Element) == 1) return *reinterpret_cast<const unsigned char*>(element);
  if constexpr (sizeof(Element) == 2) return *reinterpret_cast<const unsigned short*>(element);
  if constexpr (sizeof(Element) == 4) return *reinterpret_cast<const u32*>(element);
  return *reinterpret_cast<const u64*>(element);
}

/// One warp's part.
class Fingerprint {
 public:
  MASKL_INLINE Fingerprint(const Batch& batch, u32 most_read_whole, Share part)
      : part_(part), most_read_whole_(most_read_whole) {
#pragma unroll 1
    for (u32 b = part.first_lane(); b < batch.sequences; b += part.lanes()) sum_ += fingerprint_of_sequence(batch, b);
  }

  template <class Element>
  MASKL_INLINE void add(const Element* scalar) {
    ++tables_;
    if (part_.first_lane() == 0) sum_ += fingerprint_term(tables_, 0, bits_at(scalar));
  }

  template <class Element, i32 rank>
  MASKL_INLINE void add(const TensorParam<Element, rank>& tensor) {
    constexpr i32 at_once = rank <= 2 ? loads_in_flight : loads_in_flight / 2;
    ++tables_;
    Sampler sampler;
#pragma unroll
    for (const ParamAxis& axis : tensor.axes) sampler.add_axis(axis.size, axis.stride);
    sampler.limit_to(most_read_whole_);
#pragma unroll 1
    for (u32 first = part_.first_lane(); first < sampler.count(); first += at_once * part_.lanes()) {
#pragma unroll
      for (i32 i = 0; i < at_once; ++i) {
        // Repeating the last element, instead of branching, keeps the loads in flight together.
        const u32 element = min(first + i * part_.lanes(), sampler.count() - 1);
        const Element* at = tensor.data;
        u32 rest = sampler.number_of(element);
#pragma unroll
        for (i32 axis = rank - 1; axis >= 0; --axis)
          at += sampler.step(rest, tensor.axes[axis].size, tensor.axes[axis].stride);
        sum_ += fingerprint_term(tables_, first + i * part_.lanes(), bits_at(at));
      }
    }
  }

  MASKL_INLINE u64 total() const { return warp_sum(sum_); }

 private:
  Share part_;
  u32 most_read_whole_;
  u32 tables_ = 0;
  u64 sum_ = 0;
};

template <class Checks, class Arguments>
MASKL_INLINE u64 fingerprint_of(const Arguments& args, const typename Checks::Data& mask, i32 part) {
  Fingerprint fingerprint(args.batch, args.most_read_whole, {part, args.fingerprint_parts});
  Checks::add_tensors(mask, fingerprint);
  return fingerprint.total();
}

/// A warp for each part. It reads while the planner runs, and writes once that is done.
template <class Checks>
MASKL_INLINE void seal_kernel(const SealArguments& args, const typename Checks::Data& mask) {
  let_next_kernel_start();
  const Share warp = share_of_grid();
  const bool has_part = warp.index < args.fingerprint_parts;
  const u64 part = has_part ? fingerprint_of<Checks>(args, mask, warp.index) : 0;
  wait_for_previous_kernel();
  if (has_part && lane_index() == 0) args.seal->fingerprint[warp.index] = part;
  if (warp.first_lane() == 0) args.seal->stamp = args.stamp;
  if (args.cleared == nullptr) return;
#pragma unroll 1
  for (u32 b = warp.first_lane(); b < args.batch.sequences; b += warp.lanes()) args.cleared[b] = 0;
}

}  // namespace maskl::device
