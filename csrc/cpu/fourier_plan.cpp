#include "fourier_plan.h"

#include <cmath>

namespace mno::cpu {
namespace {

// exp(-2 pi i k / period)
Rotation rotation(Index k, Index period) {
  const double angle = -2 * M_PI * k / period;
  return {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))};
}

// The eights come last, because they fill the registers and the last pass has no twiddles.
Index first_radix(Index length) {
  const int twos = __builtin_ctzll(length);
  const Index odd = length >> twos;
  // A three takes a two with it, unless that leaves the twos in more passes.
  if (odd % 3 == 0 && (twos % 3 == 1 || (twos == 2 && odd % 9 == 0))) return 6;
  for (Index factor = 3; factor * factor <= odd; factor += 2) {
    if (odd % factor == 0) return factor;
  }
  return odd > 1 ? odd : twos == 1 ? 2 : twos % 3 ? 4 : 8;
}

}  // namespace

const Rotation* OwnedFourierPlan::table(Index rows, Index columns, Index period) {
  std::vector<Rotation>& entries = tables_.emplace_back();
  for (Index i = 0; i < rows * columns; ++i) {
    entries.push_back(rotation(i / columns * (i % columns), period));
  }
  return entries.data();
}

// Adds the passes along one axis, and returns where they leave each of its wave numbers.
std::vector<Index> OwnedFourierPlan::add_axis(Index length, Index width) {
  std::vector<Index> places{0};
  while (length > 1) {
    const Index radix = first_radix(length), steps = length / radix, known = places.size();
    passes_.push_back(
        {radix, steps, width, table(steps, radix, length), table(2, radix, radix) + radix});
    largest_radix = greater(largest_radix, radix);
    for (Index digit = 1; digit < radix; ++digit) {
      for (Index k = 0; k < known; ++k) places.push_back(places[k] + digit * steps * width);
    }
    length = steps;
  }
  return places;
}

OwnedFourierPlan::OwnedFourierPlan(const std::vector<Index>& grid) : FourierPlan{1} {
  for (const Index length : grid) points *= length;
  const Index last = grid.back(), columns = last % 2 ? last : last / 2, pitch = last / 2 + 1;
  size = points / last * columns;

  // A row is a wave vector of the leading axes.
  struct Row {
    Index place, opposite;
  };
  std::vector<Row> rows{{0, 0}};
  Index width = size;
  for (std::size_t axis = 0; axis + 1 < grid.size(); ++axis) {
    const Index n = grid[axis];
    const std::vector<Index> places = add_axis(n, width /= n);
    std::vector<Row> finer;
    for (const Row& row : rows) {
      for (Index k = 0; k < n; ++k) {
        finer.push_back({row.place + places[k], row.opposite * n + (n - k) % n});
      }
    }
    rows.swap(finer);
  }
  const std::vector<Index> places = add_axis(columns, 1);
  const Rotation* shifts = table(2, pitch, last) + pitch;

  // This order is that of `filter_modes`.
  const auto add_pair = [&](Index row, Index k) {
    const Index other = rows[row].opposite;
    const Index here = rows[row].place + places[k];
    const Index there = rows[other].place + places[k ? columns - k : 0];
    if (halved() && (k == 0 || 2 * k == columns) && other < row) return;
    pairs_.push_back({here, there, shifts[k]});
    modes_.push_back(row * pitch + k);
    if (!halved()) return;
    if (k == 0 || here != there) modes_.push_back(other * pitch + columns - k);
    if (k == 0 && here != there)
      modes_.insert(modes_.end(), {other * pitch, row * pitch + columns});
  };
  const Index row_count = rows.size();
  for (Index row = 0; row < row_count; ++row) add_pair(row, 0);
  edge_count = pairs_.size();
  for (Index row = 0; row < row_count; ++row) {
    for (Index k = 1; 2 * k <= columns; ++k) add_pair(row, k);
  }
  pass_count = passes_.size(), passes = passes_.data();
  pair_count = pairs_.size(), pairs = pairs_.data();
  mode_count = modes_.size(), modes = modes_.data();
}

}  // namespace mno::cpu
