// What all backward consumers do for a warp's part of a step: its place, its bits, its scores, and its turn at dQ.
#pragma once

#include "attention/backward/items.cuh"
#include "hopper/backward/step_bits.cuh"
#include "hopper/backward/storage.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

/// Items are named by their numbers in the stream, as steps are.
template <class Config, class Mask>
class WarpSteps {
  using Shared = BackwardStorage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 keys = Shared::keys;

 public:
  static constexpr i32 queries = Shared::warp_queries;
  /// Whether registers have room for what spares a step its waits.
  static constexpr bool looks_ahead =
      Shared::is_narrow && !Config::has_tables && !(Config::takes_turns && (Config::has_score || Config::dropout));

  MASKL_INLINE WarpSteps(const BackwardArguments& args, const typename Mask::Data& mask, Shared& shared, i32 warp,
                         i32 further = 0)
      : args_(args), mask_(mask), shared_(shared), warp_(warp), first_query_(Shared::first_query(warp) + further) {}

  MASKL_INLINE PlaceOfPairs place_of(u32 item_number, u32 number) const {
    const Item& item = shared_.stream.item(item_number);
    const Tile& tile = shared_.stream.tile(number);
    return {context_for(item, tile), first_key(item), first_query(tile)};
  }

  /// Stored bits are on their way when this returns.
  MASKL_INLINE PairBits kept_bits(u32 item_number, u32 number, u32 flags) const {
    return step_bits<Mask, queries>(args_.plan, mask_, shared_.stream.tile(number), flags, Shared::first_key(warp_),
                                    first_query_, [&] { return place_of(item_number, number); });
  }

  /// Starts K Q^T and then V dO^T, as a group each. V's first `held_steps` come from registers.
  template <i32 held_steps = 0>
  MASKL_INLINE void multiply_scores(u32 item_number, u32 number, float (&scores)[queries / 2],
                                    float (&d_weights)[queries / 2], const u32* held_values = nullptr) const {
    const u32 my_keys = Shared::first_key(warp_) / warpgroup_rows * warpgroup_rows * slab_row_bytes;
    const u32 my_queries = first_query_ * slab_row_bytes;
    const SharedMatrix<keys> k(shared_address(shared_.k[item_number % Shared::key_stages]) + my_keys);
    const SharedMatrix<keys> v(shared_address(shared_.v[item_number % Shared::key_stages]) + my_keys);
    const SharedMatrix<Shared::step_queries> q(shared_address(shared_.q[number % Config::stages]) + my_queries);
    const SharedMatrix<Shared::step_queries> d_out(shared_address(shared_.d_out[number % Config::stages]) + my_queries);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < steps_for(Config::head_dim); ++step) {
      multiply<Element, Product::a_bt, queries / 2>(scores, k.columns(step), q.columns(step), step > 0);
    }
    commit_products();
#pragma unroll
    for (i32 step = 0; step < steps_for(Config::value_dim); ++step) {
      if (step < held_steps) {
        multiply_held<Element, Product::a_bt, queries / 2>(d_weights, held_values + 4 * step, d_out.columns(step),
                                                           step > 0);
      } else {
        multiply<Element, Product::a_bt, queries / 2>(d_weights, v.columns(step), d_out.columns(step), step > 0);
      }
    }
    commit_products();
  }

  /// From the products to the weights and their scores' gradients, two in a register. Statistics for `held_columns` are
  /// read before the products crowd shared memory. Earlier products have ended when it returns.
  template <class Score, i32 held_columns>
  MASKL_INLINE void differentiate(const typename Score::Data& score, u32 item_number, u32 number, u32 flags,
                                  u32* weights, u32* d_scores) const {
    const StatisticsFor<Config>& statistics = shared_.statistics[number % Config::stages];
    const PairsOfWarpWith<held_columns> pairs{statistics.shift + first_query_,       statistics.delta + first_query_,
                                              statistics.residues(first_query_),     statistics.has_residues(),
                                              kept_bits(item_number, number, flags), (flags & Tile::masked) != 0};
    float scores[queries / 2], d_weights[queries / 2];
    multiply_scores(item_number, number, scores, d_weights);

    const auto take = [&](i32 i, float2 two_weights, float2 two_d_scores) {
      weights[i / 2] = pack<Element>(two_weights.x, two_weights.y);
      d_scores[i / 2] = pack<Element>(two_d_scores.x, two_d_scores.y);
    };
    const auto await_gradients = [&] {
      pin(scores);
      // This has long been passed. Its branch keeps ptxas from lifting the wait below above the exponentials.
      shared_.queries_loaded.wait(number);
      wait_for_products<0>();
      pin(d_weights);
    };
    wait_for_products<1>();
    pin(scores);
    differentiate_pairs<Config, Score>(args_, score, place_of(item_number, number), pairs, scores, d_weights, take,
                                       await_gradients);
  }

  /// Reads what is the same for all lanes. Were that known, ptxas would wait for it at once, for a uniform register.
  template <class Value>
  MASKL_INLINE Value read_lazily(const Value& value) const {
    return (&value)[looks_ahead ? static_cast<u32>(lane_) / warp_size : threadIdx.y];
  }

  /// Waits for the turn at a step's dQ, and returns the whole step's share.
  MASKL_INLINE DqShare await_turn(u32 number) const {
    if constexpr (Config::takes_turns) shared_.turn_given.wait(number);
    return shared_.turns[number % turn_slots].share;
  }

  /// The whole step's, without turns. It is on its way when this returns.
  MASKL_INLINE DqShare read_share(u32 number) const { return read_lazily(shared_.turns[number % turn_slots].share); }
  MASKL_INLINE DqShare my_part(DqShare of_step) const {
    return of_step.template part<Config>(Shared::first_dq_row(warp_), Shared::first_dq_column(warp_));
  }

  /// Starts to load what the last key tile adds to its share, from column `first` on.
  template <i32 at_once>
  MASKL_INLINE void load_earlier(DqShare share, EarlierSums<at_once>& earlier, i32 first = 0) const {
    if constexpr (Config::takes_turns) earlier.load(share.from(first), Shared::own_dq_columns(warp_, first), 0);
  }

  /// Adds or stores this warp's share from column `first` on, which it can do under the products that still run.
  /// `earlier` has been loaded for the first accumulators.
  template <i32 count, i32 at_once>
  MASKL_INLINE void send_dq(DqShare share, float (&dq)[count], EarlierSums<at_once>& earlier, i32 first = 0) const {
    const DqColumns columns = Shared::own_dq_columns(warp_, first);
    const i32 lane = looks_ahead ? lane_ : Lane().index;
    if (share.is(DqRole::adds)) {
      send_sums<DqRole::adds>(share.from(first), columns, dq, lane);
    } else if constexpr (Config::takes_turns) {
      if (share.is(DqRole::starts)) {
        send_sums<DqRole::starts>(share.from(first), columns, dq, lane);
      } else {
        absorb_sums(share.from(first), columns, dq, earlier, 0);
      }
    }
  }

  MASKL_INLINE void end_turn(u32 number) const {
    if (!Config::takes_turns) return;
    __syncwarp();
    if (elected()) shared_.turn_ended[number % turn_slots].arrive();
  }

  /// What the last key tile has left to do, once those products have freed their registers. The turn's slot is not
  /// used again until this warp has released the queries of a later step.
  template <i32 count, i32 at_once>
  MASKL_INLINE void write_dq(u32 number, DqShare share, float (&dq)[count], EarlierSums<at_once>& earlier,
                             i32 first = 0) const {
    if (!Config::takes_turns || !share.writes_dq()) return;
    const GivenTurn& turn = shared_.turns[number % turn_slots];
    const i32 first_row = Shared::first_dq_row(warp_);
    Element* to = static_cast<Element*>(turn.first_dq_row) + (rows_are_ordered ? 0 : first_row) * args_.dq.row_stride +
                  (Shared::first_dq_column(warp_) + first);
    finish_sums(share.from(first), Shared::own_dq_columns(warp_, first), dq, earlier, args_.scale, to,
                args_.dq.row_stride, rows_are_ordered ? args_.dq.order.len : turn.rows - first_row,
                args_.dq.order.tokens + (turn.rows + first_row));
  }

  /// This warp's rows of dK or dV.
  MASKL_INLINE RowsOut rows_of(u32 item_number, const Strided& parts, i32 dim) const {
    return key_rows_of(args_, shared_.stream.item(item_number), parts, Shared::first_key(warp_), dim);
  }

 private:
  MASKL_INLINE i32 first_key(const Item& item) const { return item.first_row + Shared::first_key(warp_); }
  MASKL_INLINE i32 first_query(const Tile& tile) const { return tile.first_column + first_query_; }

  MASKL_INLINE Context context_for(const Item& item, const Tile& tile) const {
    return context_of(args_.batch, item.b, item.first_head + tile.head_in_item(), item.sequence);
  }

  const BackwardArguments& args_;
  const typename Mask::Data& mask_;
  Shared& shared_;
  const i32 warp_;
  const i32 first_query_;  ///< In a step.
  /// The shuffle keeps it in a register. ptxas would read a special register again, which queues behind the products.
  const i32 lane_ = looks_ahead ? __shfl_sync(all_lanes, lane_index(), lane_index()) : 0;
};

}  // namespace maskl::device
