// The cell repair on the CPU: vectorized passes around the maths in repair/.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "common/kernels.h"
#include "cpu/parallel.h"
#include "repair/update.h"
#include "repair/withholding.h"

namespace pft3a::PFT3A_ISA {
namespace {

using namespace repair;

constexpr int64_t kBlockCellCount = 1 << 13;  // a block of rows stays in cache while its tiles are read
constexpr int64_t kMinBlockRowCount = 32;
constexpr int64_t kColumnsPerSlice = 256;

struct SingleThread {
  static constexpr int rank = 0;
  static constexpr int size = 1;

  void sync() const {}
  template <int N> void sum_each(double (&)[N]) const {}
  template <class T, class Predicate> int sort_selected(T* cells, int count, Predicate is_selected) const {
    T* end = std::remove_if(cells, cells + count, [&](T cell) { return !is_selected(cell); });
    std::sort(cells, end, [](T a, T b) { return a < b; });  // the lambda keeps this copy local to the instruction set
    return int(end - cells);
  }
};

// The columns of one vector, in a block of rows.
struct Tile {
  int64_t first_row, end_row;
  int first_column;
};

// Calls body(tile, lane_count). Each column's bounds and counts then stay in registers for a block of rows.
template <class T, class Body> PFT3A_INLINE void for_each_tile(const Slice& rows, int64_t column_count, Body body) {
  const int64_t block_row_count = std::max(kMinBlockRowCount, kBlockCellCount / column_count);
  for (int64_t first_row = rows.first; first_row < rows.end; first_row += block_row_count) {
    const int64_t end_row = std::min(first_row + block_row_count, rows.end);
    for_each_vector<T>(int(column_count), [&](int first_column, auto lane_count) {
      body(Tile{first_row, end_row, first_column}, lane_count);
    });
  }
}

// One field of the tile's columns.
template <class T, class Field, class LaneCount>
PFT3A_INLINE Vec<T> load_field(const View& table, Field field, const Tile& tile, LaneCount lane_count) {
  const double* values = &ColumnFields<Field>(table, tile.first_column)[field];
  Vec<T> vector{};
  for (int lane = 0; lane < lane_count; ++lane) vector[lane] = T(values[lane]);
  return vector;
}

// A vectorized test finds the columns of a tile that have a cell outside the kept interval. Only those are repaired.
template <class T> bool repair_rows(const RepairCells& call, const Slice& rows) {
  const int64_t column_count = call.columns.cols;
  const T* input = call.columns.as<T>();
  T* output = call.output.as<T>();
  if (output) {
    const int64_t first_cell = rows.first * column_count;
    std::memcpy(output + first_cell, input + first_cell, (rows.end - rows.first) * column_count * sizeof(T));
  }
  bool changes_cells = false;
  for_each_tile<T>(rows, column_count, [&](const Tile& tile, auto lane_count) {
    if (changes_cells && !output) return;
    const Vec<T> keep_low = load_field<T>(call.state, State::keep_low, tile, lane_count);
    const Vec<T> keep_high = load_field<T>(call.state, State::keep_high, tile, lane_count);
    Vec<IndexOf<T>> has_outside{};
    Vec<IndexOf<T>> has_nan{};
    for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
      const Vec<T> cells = load_first(input + row * column_count + tile.first_column, lane_count);
      has_outside |= (cells < keep_low) | (cells > keep_high);
      has_nan |= cells != cells;
    }
    if (reduce_max(-(has_outside | has_nan)) == 0) return;
    for (int lane = 0; lane < lane_count; ++lane) {
      const int64_t column = tile.first_column + lane;
      const ColumnState state(call.state, column);
      if (!has_outside[lane] && !(has_nan[lane] && state[State::imputes_missing] > 0)) continue;
      const Plan plan = Plan::load(state);
      for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
        T cell = input[row * column_count + column];
        if (!plan.repair_cell(cell)) continue;
        changes_cells = true;
        if (output) output[row * column_count + column] = cell;
      }
    }
  });
  return changes_cells;
}

template <class T> void count_rows(const UpdateRepairPlan& call, const Slice& rows, const PartialCounts& partial) {
  const int64_t column_count = call.columns.cols;
  for_each_tile<T>(rows, column_count, [&](const Tile& tile, auto lane_count) {
    const auto load_bound = [&](Source field) { return load_field<T>(call.source, field, tile, lane_count); };
    const auto load_cells = [&](int64_t row) {
      return load_first(call.columns.as<T>() + row * column_count + tile.first_column, lane_count);
    };
    const Range<Vec<T>> range{load_bound(Source::low), load_bound(Source::high), load_bound(Source::far_low),
                              load_bound(Source::far_high)};
    Vec<IndexOf<T>> counts[kCounterCount] = {};
    for (int64_t row = tile.first_row; row < tile.end_row; ++row) range.count_cell(load_cells(row), counts);
    for (int counter = 0; counter < kCounterCount; ++counter)
      for (int lane = 0; lane < lane_count; ++lane)
        partial.at(rows.thread, counter, tile.first_column + lane) += int(counts[counter][lane]);
  });
}

template <class T> void update_plan(const UpdateRepairPlan& call, Context& context) {
  const int64_t column_count = call.columns.cols;
  const Slices row_slices = Slices::of_rows(context, call.get_valid_row_count(), column_count);
  const int64_t count_size = row_slices.threads() * kCounterCount * column_count;
  const PartialCounts partial{context.scratch<int>(count_size), row_slices.threads(), column_count};
  std::fill_n(partial.data, count_size, 0);
  row_slices.each([&](const Slice& rows) { count_rows<T>(call, rows, partial); });

  const Slices column_slices(context, column_count, kColumnsPerSlice);
  FitWorkspace<T>* workspaces = context.scratch<FitWorkspace<T>>(column_slices.threads());
  column_slices.each([&](const Slice& columns) {
    for (int64_t column = columns.first; column < columns.end; ++column)
      update_column(SingleThread{}, call, partial, column, workspaces[columns.thread]);
  });
  withhold_repairs(SingleThread{}, call);
}

}  // namespace

void run(const RepairCells& call, Context& context) {
  const auto repair_slice = call.columns.dtype == DType::kFloat64 ? repair_rows<double> : repair_rows<float>;
  std::atomic<bool> changes_cells = false;
  Slices::of_rows(context, call.columns.rows, call.columns.cols).each([&](const Slice& rows) {
    if (repair_slice(call, rows)) changes_cells.store(true, std::memory_order_relaxed);
  });
  if (call.changes_cells) *call.changes_cells = changes_cells;
}

void run(const UpdateRepairPlan& call, Context& context) {
  if (call.columns.dtype == DType::kFloat64) return update_plan<double>(call, context);
  update_plan<float>(call, context);
}

}  // namespace pft3a::PFT3A_ISA
