// A square of pairs that may read any entries of a table, but the same for all of a run's readers. Its sums are added
// to the gradient a diagonal at a time, since most such tables go by distances or by blocks, and change seldom on one.
#pragma once

#include "language/gradients.cuh"
#include "tables/square.cuh"
#include "tables/steps.cuh"

namespace maskl::device {

template <class Config, class Score>
class ScatteredSquare {
  using Lookup = typename Score::Lookup;
  using Entry = typename Lookup::Entry;
  using Layout = TableLayout<Lookup::rank>;

 public:
  /// Its corner counts from the start of the sequence. Each lane stands for one query and one key.
  MASKL_INLINE ScatteredSquare(const BackwardArguments& args, const TableArguments& /*tables*/,
                               const typename Score::Data& data, const TableRun& run, i32 row, i32 column)
      : sums_(args.parameter_sums),
        data_(data),
        c_(context_of(args.batch, run.first_b, run.first_h, run.sequence)),
        head_(Score::head(data, c_)),
        exists_(row < c_.sequence.q.len && column < c_.sequence.kv.len),
        q_(nearest_position(c_.sequence.q, row + lane_index())),
        kv_(nearest_position(c_.sequence.kv, column + lane_index())),
        query_(Score::query(data, c_, head_, q_)),
        key_(Score::key(data, c_, head_, kv_)) {}

  MASKL_INLINE void load(EightEntries<Entry> (&entries)[thread_queries], SharedSquare& shared) const {
    if (!exists_) return;
    const auto& table = Lookup::table(data_);
    const Offsets offsets = Lookup::is_separable ? separate(layout_of(table)) : Offsets{};
    if (offsets.hold) {
      i32 of_keys[thread_keys];
#pragma unroll
      for (i32 key = 0; key < thread_keys; ++key)
        of_keys[key] = from_lane(offsets.of_column, first_key_in_square() + key);
#pragma unroll
      for (i32 which = 0; which < thread_queries; ++which) {
        const Entry* const row =
            opaque(table.data + offsets.corner + from_lane(offsets.of_row, query_in_square(which)));
        entries[which] = EightEntries<Entry>::of([&](i32 key) { return read(row + of_keys[key]); });
      }
      return;
    }
#pragma unroll(Score::is_large ? 1 : 8)
    for (i32 row = 0; row < square_tokens; ++row) {
      const TableOffset offset = layout_of(table).offset_of(indices(row, key_, kv_));
      shared[row][lane_index()] = offset.is_inside ? read(table.data + offset.elements) : 0;
    }
    take_entries(shared, entries);
  }

  MASKL_INLINE void prefetch() const {}

  MASKL_INLINE void finish(const SquareAccumulators& sums, SharedSquare& shared) const {
    if (!exists_) return;
    share_sums(sums, shared);
    const Layout layout = layout_of(Lookup::table(data_)).row_major();
    float* const gradient = Lookup::gradient(data_);
    const Offsets offsets = Lookup::is_separable ? separate(layout) : Offsets{};
    // A lane's diagonal wraps round, from the last column to the first.
    const auto column_in = [](i32 row) { return (row + lane_index()) % square_tokens; };
    const i64 step = from_lane(offsets.of_row, 1);
    GradientRun run;
    if (offsets.hold &&
        __all_sync(all_lanes, offsets.of_row == lane_index() * step && offsets.of_column == -offsets.of_row) != 0) {
      float above = 0, below = 0;
#pragma unroll
      for (i32 row = 0; row < square_tokens; ++row) {
        const float sum = shared[row][column_in(row)];
        if (lane_index() < square_tokens - row) {
          above += sum;
        } else {
          below += sum;
        }
      }
      run.add(sums_, gradient + offsets.corner + offsets.of_column + square_tokens * step, below);
      run.add(sums_, gradient + offsets.corner + offsets.of_column, above);
    } else if (offsets.hold) {
#pragma unroll 2
      for (i32 row = 0; row < square_tokens; ++row) {
        const i32 offset = from_lane(offsets.of_row, row) + from_lane(offsets.of_column, column_in(row));
        run.add(sums_, gradient + offsets.corner + offset, shared[row][column_in(row)]);
      }
    } else {
#pragma unroll(Score::is_large ? 1 : 2)
      for (i32 row = 0; row < square_tokens; ++row) {
        const i32 column = column_in(row);
        const TableOffset offset = layout.offset_of(indices(row, from_lane(key_, column), from_lane(kv_, column)));
        run.add(sums_, offset.is_inside ? gradient + offset.elements : nullptr, shared[row][column]);
      }
    }
    run.finish(sums_);
    __syncwarp();
  }

 private:
  /// See Separation.
  struct Offsets {
    bool hold;
    i64 corner;
    i32 of_row, of_column;  ///< This lane's.
  };

  MASKL_INLINE auto indices(i32 row, const typename Score::Key& key, i32 kv) const {
    return Lookup::indices(data_, c_, head_, from_lane(query_, row), key, kv - from_lane(q_, row));
  }

  MASKL_INLINE Offsets separate(const Layout& layout) const {
    const auto first_key = from_lane(key_, 0);
    const i32 first_kv = from_lane(kv_, 0);
    Separation<Lookup::rank, Lookup::varying_axes> separation(layout, indices(0, first_key, first_kv));
    const i32 of_row = separation.offset_of_row(Lookup::indices(data_, c_, head_, query_, first_key, first_kv - q_));
    const i32 of_column = separation.offset_of_column(indices(0, key_, kv_));
    return {separation.holds(), separation.offset_of_corner(), of_row, of_column};
  }

  const ExactSums sums_;
  const typename Score::Data& data_;
  const Context c_;
  const typename Score::Head head_;
  const bool exists_;
  const i32 q_, kv_;
  const typename Score::Query query_;
  const typename Score::Key key_;
};

}  // namespace maskl::device
